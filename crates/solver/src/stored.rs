//! A problem as plain data, in which variables and edges still share their domains and tables.

use serde::{Deserialize, Serialize};

use crate::{Choice, Problem};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stored {
    /// The number of rows, and each choice's row, cost, bytes and scratch.
    domains: Vec<(u32, Vec<[u64; 4]>)>,
    /// By row and column.
    tables: Vec<Vec<Vec<u64>>>,
    /// The domain of each.
    variables: Vec<usize>,
    /// Two variables and their table.
    edges: Vec<[usize; 3]>,
}

impl Stored {
    pub fn new(problem: &Problem) -> Self {
        let numbers = |own: &Choice| [own.row.into(), own.cost, own.bytes, own.scratch];
        let edges = problem.variables.iter_enumerated().flat_map(|(id, variable)| {
            let own = variable.links.iter().filter(|link| !link.transposed);
            own.map(move |link| [id.index(), link.neighbour.index(), link.table.index()])
        });
        Self {
            domains: (problem.domains.iter())
                .map(|domain| (domain.rows as u32, domain.choices.iter().map(numbers).collect()))
                .collect(),
            tables: (problem.tables.iter())
                .map(|table| table.outer_iter().map(|row| row.iter().map(|&cost| cost as u64).collect()).collect())
                .collect(),
            variables: problem.variables.iter().map(|variable| variable.domain.index()).collect(),
            edges: edges.collect(),
        }
    }

    /// `None` if its parts do not go together, or a variable has no choice or over `most_rows` rows.
    pub fn problem(&self, most_rows: u32) -> Option<Problem> {
        let mut problem = Problem::default();
        for &(rows, ref choices) in &self.domains {
            let choice = |&[row, cost, bytes, scratch]: &[u64; 4]| {
                (row < rows.into()).then_some(Choice { row: row as u32, cost, bytes, scratch })
            };
            let choices = choices.iter().map(choice).collect::<Option<Vec<_>>>();
            problem.add_domain(rows as usize, choices.filter(|own| !own.is_empty() && rows <= most_rows)?);
        }
        for table in &self.tables {
            let columns = table.first()?.len();
            let costs = table.iter().all(|row| row.len() == columns).then(|| table.concat())?;
            problem.add_table(table.len(), columns, costs);
        }
        for &domain in &self.variables {
            problem.add_variable((domain < self.domains.len()).then(|| domain.into())?);
        }
        let rows = |variable: usize| Some(self.domains[*self.variables.get(variable)?].0 as usize);
        for &[a, b, table] in &self.edges {
            let costs = self.tables.get(table)?;
            if a == b || (rows(a)?, rows(b)?) != (costs.len(), costs[0].len()) {
                return None;
            }
            problem.connect(a.into(), b.into(), table.into());
        }
        Some(problem)
    }
}

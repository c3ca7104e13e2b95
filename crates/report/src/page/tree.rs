//! A plan's operators as a tree of modules, in which those of the same structure are one.

use std::collections::HashMap;

use indexmap::IndexMap;
use itertools::Itertools;
use shardwise::plan_file::OperatorPlan;

use crate::fold::fold;

/// What lies deeper stays in the name of the last module.
const MOST_DEPTH: usize = 24;

/// A module, or with no children an operator. It stands for all its copies.
pub struct Node<'a> {
    /// Those of its copies in one parent. An operator has none, unless it is all that its module has.
    names: Vec<String>,
    pub copies: usize,
    /// In it and below it, in all the copies of it and of its parents.
    pub operators: Vec<usize>,
    pub children: Vec<Node<'a>>,
    pub first: &'a OperatorPlan,
    /// Equal for equal structures.
    structure: usize,
}

/// A name without its numbers, and an operator's kind and shapes or a module's children with their copies.
type Structure = (String, String, Vec<(usize, usize)>);

struct Builder<'a> {
    operators: &'a [OperatorPlan],
    structures: HashMap<Structure, usize>,
}

/// The top modules, with the operators at whose places `is_shown` holds.
pub fn tree(operators: &[OperatorPlan], is_shown: impl Fn(usize) -> bool) -> Vec<Node<'_>> {
    let shown = (0..operators.len()).filter(|&index| is_shown(index));
    let shown = shown.map(|index| (index, operators[index].scope.as_str())).collect();
    Builder { operators, structures: HashMap::new() }.children(shown, 0)
}

fn without_numbers(name: &str) -> String {
    name.replace(|own: char| own.is_ascii_digit(), "")
}

/// The layouts of an operator's inputs without their axes.
fn shapes(operator: &OperatorPlan) -> String {
    let whole = |layout: &String| {
        let parts = layout.split(']').next().unwrap_or_default().split([',', '*']);
        parts.map(|part| part.split('@').next().unwrap_or_default()).join(",")
    };
    operator.inputs.iter().map(whole).join("")
}

impl<'a> Builder<'a> {
    fn intern(&mut self, structure: Structure) -> usize {
        let next = self.structures.len();
        *self.structures.entry(structure).or_insert(next)
    }

    /// `members` has each operator with what is left of its scope.
    fn children(&mut self, members: Vec<(usize, &'a str)>, depth: usize) -> Vec<Node<'a>> {
        let mut groups = IndexMap::<Result<&str, usize>, Vec<_>>::new();
        for (index, scope) in members {
            let (name, rest) = scope.split_once(['.', '/']).filter(|_| depth < MOST_DEPTH).unwrap_or((scope, ""));
            groups.entry(if scope.is_empty() { Err(index) } else { Ok(name) }).or_default().push((index, rest));
        }
        let mut nodes = IndexMap::<usize, Node>::new();
        for (key, members) in groups {
            let node = match key {
                Ok(name) => self.module(name, members, depth),
                Err(index) => self.operator(index),
            };
            match nodes.get_mut(&node.structure) {
                Some(first) => {
                    first.copies += node.copies;
                    first.names.extend(node.names.iter().cloned());
                    first.absorb(node);
                }
                None => _ = nodes.insert(node.structure, node),
            }
        }
        nodes.into_values().collect()
    }

    fn operator(&mut self, index: usize) -> Node<'a> {
        let first = &self.operators[index];
        let structure = self.intern((String::new(), first.kind.clone() + &shapes(first), Vec::new()));
        Node { names: Vec::new(), copies: 1, operators: vec![index], children: Vec::new(), first, structure }
    }

    /// A module with one child is that child under a longer name.
    fn module(&mut self, name: &str, members: Vec<(usize, &'a str)>, depth: usize) -> Node<'a> {
        let operators = members.iter().map(|own| own.0).collect();
        let children = self.children(members, depth + 1);
        let inside = children.iter().map(|own| (own.structure, own.copies)).collect();
        let structure = self.intern((without_numbers(name), String::new(), inside));
        match <[Node; 1]>::try_from(children) {
            Ok([only]) if only.names.is_empty() => Node { names: vec![name.to_owned()], structure, ..only },
            Ok([only]) => {
                Node { names: only.names.iter().map(|own| format!("{name}.{own}")).collect(), structure, ..only }
            }
            Err(children) => Node {
                names: vec![name.to_owned()],
                copies: 1,
                operators,
                first: children[0].first,
                children,
                structure,
            },
        }
    }
}

impl Node<'_> {
    fn absorb(&mut self, other: Self) {
        self.operators.extend(other.operators);
        self.children.iter_mut().zip(other.children).for_each(|(own, other)| own.absorb(other));
    }

    /// Empty for an operator that has no module to itself.
    pub fn name(&self) -> String {
        let lines = fold(&self.names.iter().map(String::as_str).collect_vec());
        match lines.as_slice() {
            [first, _, .., last] => format!("{first}, …, {last}"),
            _ => lines.join(", "),
        }
    }
}

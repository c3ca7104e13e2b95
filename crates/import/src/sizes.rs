//! Symbolic sizes and the values that the user gives them.

use std::{collections::BTreeMap, ops::RangeInclusive};

use itertools::Itertools;

use crate::{
    error::{Result, ensure, error},
    expression::{is_name_character, names},
    nearest,
};

/// A symbolic size and the input dimension at which it first occurs.
pub(crate) struct Needed {
    pub name: String,
    pub place: String,
}

/// An input as its file declares it.
#[derive(Clone, Debug)]
pub struct DeclaredInput {
    pub name: String,
    /// For each dimension that is not fixed, a symbolic size or an expression of several.
    pub sizes: Vec<Option<String>>,
}

impl DeclaredInput {
    /// The names that need a value. An expression needs none of its own when `dims` binds it as a whole.
    pub fn size_names(&self, dims: &BTreeMap<String, u64>) -> Vec<String> {
        let open = self.sizes.iter().flatten().filter(|&expression| !dims.contains_key(expression));
        open.flat_map(|expression| names(expression)).map(str::to_owned).collect()
    }
}

/// torch.export numbers the sizes that nobody named, as in `s72`. In a model that lacks the names, `batch` binds those in
/// the first place of its inputs, and `seq` the one in the second place of its matrices.
pub fn bind_numbered(inputs: &[DeclaredInput], dims: &BTreeMap<String, u64>) -> BTreeMap<String, u64> {
    let is_numbered = |name: &&String| name.strip_prefix('s').is_some_and(|number| number.parse::<u32>().is_ok());
    let at = |place: usize, ranks: RangeInclusive<usize>| {
        let inputs = inputs.iter().filter(|input| ranks.contains(&input.sizes.len()));
        inputs.filter_map(|input| input.sizes[place].as_ref()).filter(is_numbered).unique().collect_vec()
    };
    let sequences = Vec::from_iter(at(1, 2..=2).into_iter().exactly_one().ok());
    let mut bound = dims.clone();
    for (name, symbols) in [("batch", at(0, 2..=usize::MAX)), ("seq", sequences)] {
        let is_own = inputs.iter().any(|input| input.size_names(&BTreeMap::new()).iter().any(|own| own == name));
        if let Some(&value) = dims.get(name).filter(|_| !is_own) {
            for symbol in symbols.into_iter().filter(|&symbol| !dims.contains_key(symbol)) {
                bound.remove(name);
                bound.insert(symbol.clone(), value);
            }
        }
    }
    bound
}

/// Checks that `dims` gives a positive value to each needed size, and to nothing else.
pub(crate) fn check(dims: &BTreeMap<String, u64>, needed: &[Needed]) -> Result<()> {
    let needed: Vec<_> = needed.iter().unique_by(|size| &size.name).collect();
    let unbound: Vec<_> = needed.iter().filter(|size| !dims.contains_key(&size.name)).collect();
    for (name, &value) in dims {
        if needed.iter().any(|size| size.name == *name) {
            // A decoder with a cache has an empty past in its first step.
            ensure!(
                value > 0 || name.contains("past"),
                "the size `{name}` is 0; give it a positive value, as in --dim {name}=8"
            );
            continue;
        }
        ensure!(
            !needed.is_empty(),
            "the model has no size `{name}`: all its sizes are fixed, so drop --dim {name}={value}"
        );
        let all = needed.iter().map(|size| format!("`{}`", size.name)).join(", ");
        return Err(match nearest(name, unbound.iter().map(|size| size.name.as_str())).first() {
            Some(near) => error!("the model has no size `{name}`; did you mean `{near}`? Its sizes are {all}"),
            None => error!("the model has no size `{name}`, only {all}; drop --dim {name}={value}"),
        });
    }
    ensure!(
        unbound.is_empty(),
        "no value for {}; add {}",
        unbound.iter().map(|size| format!("the size `{}` ({})", size.name, size.place)).join(" or "),
        unbound.iter().map(|size| flag(&size.name)).join(" ")
    );
    Ok(())
}

fn flag(name: &str) -> String {
    if name.chars().all(is_name_character) { format!("--dim {name}=N") } else { format!("--dim '{name}=N'") }
}

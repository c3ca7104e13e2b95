//! The model's inputs, and the types that a file declares, with symbolic sizes bound.

use std::collections::BTreeMap;

use shardwise_graph::{Source, TensorId, TensorType};

use super::{
    data,
    proto::{Dimension, ValueInfo},
};
use crate::{
    builder::Builder,
    error::{Result, error},
    expression::{evaluate, names},
    sizes::{self, Needed},
};

/// The name of an input's dynamic dimension. Without one in the file, it is `batch` in first place and `INPUT.INDEX`
/// elsewhere.
fn size_name(input: &ValueInfo, index: usize, dimension: &Dimension) -> Option<String> {
    dimension.fixed().is_none().then(|| match (dimension.name.as_str(), index) {
        ("" | "?" | "None", 0) => "batch".to_owned(),
        ("" | "?" | "None", _) => format!("{}.{index}", input.name),
        (name, _) => name.to_owned(),
    })
}

fn declaration(input: &ValueInfo) -> Result<(i32, &[Dimension])> {
    input.tensor().ok_or_else(|| {
        error!("the input `{}` is not a tensor of known rank; export the model with example tensors", input.name)
    })
}

pub fn declared(input: &ValueInfo) -> Option<sizes::DeclaredInput> {
    let sizes = input.tensor()?.1.iter().enumerate().map(|(index, dimension)| size_name(input, index, dimension));
    Some(sizes::DeclaredInput { name: input.name.clone(), sizes: sizes.collect() })
}

/// Checks that `dims` binds exactly the symbolic sizes of `inputs`.
pub fn check_sizes(inputs: &[&ValueInfo], dims: &BTreeMap<String, u64>) -> Result<()> {
    let mut needed = Vec::new();
    for input in inputs {
        for (index, dimension) in declaration(input)?.1.iter().enumerate() {
            let Some(expression) = size_name(input, index, dimension) else { continue };
            let names = if dims.contains_key(&expression) { vec![&*expression] } else { names(&expression) };
            let place = format!("dimension {index} of `{}`", input.name);
            needed.extend(names.into_iter().map(|name| Needed { name: name.to_owned(), place: place.clone() }));
        }
    }
    sizes::check(dims, &needed)
}

pub fn add(builder: &mut Builder, input: &ValueInfo, dims: &BTreeMap<String, u64>) -> Result<TensorId> {
    let (code, dimensions) = declaration(input)?;
    let size_names: Vec<_> =
        dimensions.iter().enumerate().map(|(index, dimension)| size_name(input, index, dimension)).collect();
    let size = |(dimension, name): (&Dimension, &Option<String>)| {
        let name = name.as_deref().unwrap_or_default();
        (dimension.fixed().or_else(|| evaluate(name, dims)))
            .ok_or_else(|| error!("the size `{name}` of the input `{}` comes out negative or too large", input.name))
    };
    let shape = dimensions.iter().zip(&size_names).map(size).collect::<Result<Vec<_>>>()?;
    builder.source(&input.name, TensorType::new(data::dtype(code)?, shape), Source::Input { size_names })
}

/// The type that the file declares for a value, if it is complete.
pub fn declared_type(info: &ValueInfo, dims: &BTreeMap<String, u64>) -> Option<TensorType> {
    let (code, dimensions) = info.tensor()?;
    let sizes = dimensions.iter().map(|dimension| dimension.fixed().or_else(|| evaluate(&dimension.name, dims)));
    Some(TensorType::new(data::dtype(code).ok()?, sizes.collect::<Option<Vec<_>>>()?))
}

//! The user's inputs, the names of their sizes, and the values of the symbols behind them.

use std::{collections::BTreeMap, ops::RangeInclusive};

use super::{
    Exported, Notes, Shapes,
    schema::{Argument, InputSpec, Program, Symbolic},
    symbolic::{Symbols, symbol},
};
use crate::{
    error::{Result, ensure},
    sizes::{self, Needed},
};

pub struct Input {
    pub name: String,
    pub placeholder: String,
    pub sizes: Vec<Size>,
}

pub struct Size {
    pub example: u64,
    /// `None` if it is fixed, or follows from other sizes.
    pub symbol: Option<String>,
    pub name: Option<String>,
}

pub fn declared(program: &Program, notes: &Notes) -> Result<Vec<Input>> {
    let placeholders = program.graph_module.signature.input_specs.iter().filter_map(|spec| match spec {
        InputSpec::UserInput { arg: Argument::Tensor(tensor) } => Some(&tensor.name),
        _ => None,
    });
    let input = |(index, placeholder): (usize, &String)| {
        let sizes = program.graph_module.graph.meta(placeholder)?.sizes.iter().map(|size| match size {
            Symbolic::Expression { expr_str, hint } => {
                let example = hint.as_ref().and_then(|hint| hint.as_int).unwrap_or(1) as u64;
                Size { example, symbol: symbol(expr_str).map(str::to_owned), name: None }
            }
            Symbolic::Number(size) => Size { example: *size as u64, symbol: None, name: None },
            Symbolic::Bool(_) => Size { example: 1, symbol: None, name: None },
        });
        let name = notes.inputs.get(index).unwrap_or(placeholder).clone();
        Ok(Input { name, placeholder: placeholder.clone(), sizes: sizes.collect() })
    };
    let mut inputs = placeholders.enumerate().map(input).collect::<Result<Vec<_>>>()?;
    name_sizes(&mut inputs);
    for (input, names) in inputs.iter_mut().zip(&notes.size_names) {
        input.sizes.iter_mut().zip(names).for_each(|(size, name)| size.name.clone_from(name));
    }
    Ok(inputs)
}

/// The export forgets the names of sizes. First dimensions become `batch`, `batch2` and so on, and others `seq`, `seq2`
/// and so on, with one name for those that are equal in the example.
fn name_sizes(inputs: &mut [Input]) {
    let (mut examples, mut names) = ([Vec::new(), Vec::new()], BTreeMap::new());
    for (dimension, size) in inputs.iter_mut().flat_map(|input| input.sizes.iter_mut().enumerate()) {
        let Some(symbol) = &size.symbol else { continue };
        let name = names.entry(symbol.clone()).or_insert_with(|| {
            let (stem, seen) = if dimension == 0 { ("batch", &mut examples[0]) } else { ("seq", &mut examples[1]) };
            if !seen.contains(&size.example) {
                seen.push(size.example);
            }
            match seen.iter().take_while(|&&example| example != size.example).count() {
                0 => stem.to_owned(),
                index => format!("{stem}{}", index + 1),
            }
        });
        size.name = Some(name.clone());
    }
}

/// For a file: each size is given by its name, or else it is the example's.
pub fn bind<'p>(exported: &'p Exported, dims: &BTreeMap<String, u64>) -> Result<Symbols<'p>> {
    let (mut values, mut named, mut needed) = (BTreeMap::new(), dims.clone(), Vec::new());
    for input in &exported.inputs {
        for (dimension, size) in input.sizes.iter().enumerate() {
            let (Some(symbol), Some(name)) = (&size.symbol, &size.name) else { continue };
            let place = format!("dimension {dimension} of `{}`", input.name);
            let (value, range) = (*named.entry(name.clone()).or_insert(size.example), range(&exported.program, symbol));
            ensure!(value <= *range.end(), "{place} is {value}, but it was exported for at most {}", range.end());
            ensure!(value >= *range.start(), "{place} is {value}, but it was exported for {} or more", range.start());
            values.insert(symbol.as_str(), value);
            needed.push(Needed { name: name.clone(), place });
        }
    }
    sizes::check(&named, &needed)?;
    let symbols = Symbols::new(values);
    for input in &exported.inputs {
        let shape = symbols.sizes(&exported.program.graph_module.graph.meta(&input.placeholder)?.sizes);
        ensure!(shape.is_some(), "a size of `{}` is derived from one that no input has; export it fixed", input.name);
    }
    Ok(symbols)
}

/// For a capture: the symbols that give the inputs these shapes, if the program holds for them.
pub fn admitted<'p>(exported: &'p Exported, shapes: &Shapes) -> Option<Symbols<'p>> {
    let Exported { program, notes, inputs } = exported;
    let mut values = BTreeMap::new();
    for input in inputs {
        let sizes = input.sizes.iter().zip(shapes.get(&input.name)?);
        values.extend(sizes.filter_map(|(size, &value)| Some((size.symbol.as_deref()?, value))));
    }
    let is_in_range = values.iter().all(|(symbol, value)| range(program, symbol).contains(value));
    let symbols = Symbols::new(values);
    let shape = |input: &Input| symbols.sizes(&program.graph_module.graph.meta(&input.placeholder).ok()?.sizes);
    let fits = inputs.iter().all(|input| shape(input).as_ref() == shapes.get(&input.name));
    let is_example = inputs.iter().all(|it| it.sizes.iter().map(|size| &size.example).eq(&shapes[&it.name]));
    let holds = |guard: &'p String| symbols.expression(guard) == Some(1.0);
    (fits && (is_example || (is_in_range && notes.guards.iter().all(holds)))).then_some(symbols)
}

/// The export takes every size to be at least 2, and runs at 1 all the same, and at 0 where a capture allows it.
fn range(program: &Program, symbol: &str) -> RangeInclusive<u64> {
    let range = program.range_constraints.get(symbol);
    let least = range.and_then(|range| range.min_val).filter(|&least| least > 2).unwrap_or(0) as u64;
    least..=range.and_then(|range| range.max_val).map_or(u64::MAX, |most| most as u64)
}

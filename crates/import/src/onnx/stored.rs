//! A file's stored tensors as parameters and constants, tied exactly where the user's module ties them.

use std::{path::Path, sync::Arc};

use itertools::{Itertools, iproduct};
use rustc_hash::{FxHashMap, FxHashSet};
use shardwise_graph::{Source, TensorId, TensorType};

use super::{
    data,
    origin::{Origins, Use},
    proto::{Model, Node, Tensor, ValueInfo},
};
use crate::{
    builder::{Builder, FOLD_LIMIT},
    error::Result,
    names::Names,
};

/// torch.export's ONNX optimiser merges equal tensors of up to this many elements.
const MERGE_LIMIT: u64 = 1024;
/// One matrix counts as the transpose of another if a square of this side agrees. Scattered samples would page in both.
const SIDE: usize = 32;

/// Reads stored tensors into a graph.
#[derive(Clone, Copy)]
pub struct Loader<'m> {
    pub folder: &'m Path,
    pub weights: bool,
}

impl Loader<'_> {
    pub fn add(self, builder: &mut Builder, name: &str, tensor: &Tensor, source: Source) -> Result<TensorId> {
        let ty = data::tensor_type(tensor)?;
        let wanted = self.weights || (source == Source::Constant && ty.elements() <= FOLD_LIMIT);
        let bytes = if wanted { data::bytes(tensor, &ty, self.folder)? } else { None };
        let values = bytes.map(|bytes| Arc::new(data::values(&bytes, &ty)));
        let id = builder.source(name, ty, source)?;
        builder.graph.tensors[id].values = values;
        Ok(id)
    }

    /// Whether `copy` is the transposed matrix `original`, or `None` if their bytes are absent or all alike.
    fn is_transpose(self, copy: &Entry, original: &Entry) -> Option<bool> {
        let bytes = |entry: &Entry| data::bytes(entry.tensor, &entry.ty, self.folder).ok().flatten();
        let (a, b, width) = (bytes(original)?, bytes(copy)?, original.ty.dtype.bytes() as usize);
        let (rows, columns) = original.ty.shape.iter().map(|&size| size as usize).collect_tuple()?;
        let middle = |size: usize| (size.saturating_sub(SIDE) / 2..size).take(SIDE);
        let pairs = iproduct!(middle(rows), middle(columns)).map(|(row, column)| {
            (&a[(row * columns + column) * width..][..width], &b[(column * rows + row) * width..][..width])
        });
        (!pairs.clone().all_equal()).then(|| pairs.clone().all(|(a, b)| a == b))
    }
}

struct Entry<'m> {
    tensor: &'m Tensor,
    ty: TensorType,
    /// Its name in the user's module, if it is a parameter.
    parameter: Option<String>,
}

impl Entry<'_> {
    fn mirrors(&self, other: &Self) -> bool {
        self.ty.dtype == other.ty.dtype && self.ty.shape.len() == 2 && self.ty.shape.iter().rev().eq(&other.ty.shape)
    }

    fn is_renamed(&self) -> bool {
        self.parameter.as_ref().is_some_and(|name| *name != self.tensor.name)
    }
}

#[derive(Default)]
pub struct Stored<'m> {
    pub by_name: FxHashMap<&'m str, TensorId>,
    /// Parameters of their own for the uses of a tensor that the exporter shared only because its values were equal.
    untied: FxHashMap<(*const Node, usize), TensorId>,
}

impl<'m> Stored<'m> {
    pub fn add_all(
        builder: &mut Builder,
        model: &'m Model,
        tensors: impl Iterator<Item = &'m Tensor>,
        origins: &Origins<'m>,
        loader: Loader,
    ) -> Result<Self> {
        let entry = |tensor: &'m Tensor| {
            let ty = data::tensor_type(tensor)?;
            Ok(Entry { tensor, parameter: origins.parameter(&tensor.name, &ty), ty })
        };
        let entries = tensors.map(entry).collect::<Result<Vec<_>>>()?;
        let present: FxHashSet<_> = entries.iter().filter_map(|entry| entry.parameter.as_deref()).collect();
        let originals = originals(&entries, origins, loader);
        let (mut stored, mut names, mut whole) = (Self::default(), Names::default(), FxHashMap::default());
        let mut add_parameter = |builder: &mut Builder, name: &str, entry: &Entry| {
            loader.add(builder, &names.unique(name), entry.tensor, Source::Parameter { trainable: true })
        };
        for entry in entries.iter().filter(|entry| !originals.contains_key(&*entry.tensor.name)) {
            let name = entry.tensor.name.as_str();
            let Some(parameter) = &entry.parameter else {
                stored.by_name.insert(name, loader.add(builder, name, entry.tensor, Source::Constant)?);
                continue;
            };
            let own_names = origins.uses(name).iter().filter_map(|&at| origins.own_parameter(at)).collect_vec();
            // A module that is called twice gets two folded copies of its weight.
            let is_whole = own_names.contains(&parameter.as_str());
            let earlier = whole.get(&(parameter, &entry.ty)).copied().filter(|_| is_whole);
            let id = earlier.map_or_else(|| add_parameter(builder, parameter, entry), Ok)?;
            whole.extend(is_whole.then_some(((parameter, &entry.ty), id)));
            stored.by_name.insert(name, id);
            let tied = own_names.into_iter().filter(|name| entry.ty.shape.len() > 1 && !present.contains(name));
            builder.aliases.extend(tied.map(|alias| (parameter.clone(), alias.to_owned())));

            let mut own = FxHashMap::default();
            for &at in origins.uses(name) {
                let Some(name) = merged_away(model, origins, entry, at).filter(|name| !present.contains(&**name))
                else {
                    continue;
                };
                if !own.contains_key(&name) {
                    own.insert(name.clone(), add_parameter(builder, &name, entry)?);
                }
                stored.untied.insert((at.node, at.input), own[&name]);
            }
        }
        for (copy, original) in originals.into_iter().sorted() {
            let alias = origins.real_name(copy, copy);
            builder.aliases.extend((alias != copy).then(|| (original.to_owned(), alias)));
            builder.at(copy, "");
            stored.by_name.insert(copy, builder.transpose(stored.by_name[original], &[1, 0])?);
        }
        Ok(stored)
    }

    pub fn untied(&self, node: &Node, input: usize) -> Option<TensorId> {
        self.untied.get(&(node, input)).copied()
    }
}

/// The parameter that this use had before the exporter merged it with an equal one, as it does with the ones and
/// zeros of freshly made norms.
fn merged_away(model: &Model, origins: &Origins, entry: &Entry, at: Use) -> Option<String> {
    if origins.has_signature() {
        let could_merge = entry.ty.shape.len() == 1 && entry.ty.elements() <= MERGE_LIMIT;
        return (could_merge && origins.uses(&entry.tensor.name).len() > 1)
            .then(|| origins.own_parameter(at).map(str::to_owned))?;
    }
    // The TorchScript exporter leaves an Identity node for each. A weight that is really tied gets none.
    let merged = model.producer_name == "pytorch" && at.node.op_type == "Identity" && !at.node.name.contains('/');
    let name = at.node.outputs.first().filter(|_| merged).map(|name| origins.real_name(name, name))?;
    (!is_later_call(&name, entry.parameter.as_deref()?)).then_some(name)
}

/// The TorchScript exporter numbers a module's later calls, so `ffn_1.weight` may be `ffn.weight` again.
fn is_later_call(name: &str, first: &str) -> bool {
    let numbered = name.strip_suffix(".weight").and_then(|module| module.rsplit_once('_'));
    numbered.is_some_and(|(module, call)| call.parse::<u32>().is_ok() && first.strip_suffix(".weight") == Some(module))
}

/// For each transposed copy of a tied weight, the stored tensor that it was made from.
fn originals<'m>(entries: &[Entry<'m>], origins: &Origins, loader: Loader) -> FxHashMap<&'m str, &'m str> {
    let (copies, others): (Vec<_>, Vec<_>) =
        entries.iter().filter(|entry| entry.parameter.is_some()).partition(|entry| entry.is_renamed());
    let by_name: FxHashMap<_, _> = others.iter().map(|&entry| (entry.tensor.name.as_str(), entry)).collect();
    let is_table = |entry: &&Entry| origins.uses(&entry.tensor.name).iter().any(|at| at.node.op_type == "Gather");
    let tables: Vec<_> = others.into_iter().filter(is_table).collect();
    let original = |copy: &Entry| match by_name.get(copy.parameter.as_deref()?) {
        Some(&source) => (copy.mirrors(source) && loader.is_transpose(copy, source) != Some(false)).then_some(source),
        None => {
            tables.iter().copied().find(|table| copy.mirrors(table) && loader.is_transpose(copy, table) == Some(true))
        }
    };
    copies.into_iter().filter_map(|copy| Some((&*copy.tensor.name, &*original(copy)?.tensor.name))).collect()
}

/// A graph input that is one of the module's own tensors, as `export_params=False` writes them.
pub fn declared_as_input(input: &ValueInfo, origins: &Origins) -> Option<Tensor> {
    let leaf = input.name.rsplit_once('.').map(|(_, leaf)| leaf);
    let is_stored = matches!(leaf, Some("weight" | "bias" | "running_mean" | "running_var"))
        || (input.name.starts_with("onnx::") && origins.is_used_as_weight(&input.name));
    let (data_type, dimensions) = input.tensor().filter(|_| is_stored)?;
    let dims = dimensions.iter().map(|dimension| dimension.fixed().map(|size| size as i64)).collect::<Option<_>>()?;
    data::dtype(data_type).ok()?.is_float().then(|| Tensor {
        name: input.name.clone(),
        dims,
        data_type,
        ..Tensor::default()
    })
}

//! Keeps the number of strategies in bounds for tensors of very many parts, by leaving the least useful parts whole.

use std::cmp::Reverse;

use itertools::Itertools;
use shardwise_graph::{FactorKind, TensorId};

use shardwise_spmd::Flow;

use crate::classes::{Class, ClassId, Classes, Meaning};
use crate::pinned::{Counts, Pinned};

/// The most axes of a mesh that can be searched.
pub(crate) const MOST_AXES: usize = 4;

/// The most parts that one operator or tensor may have open to cuts, for meshes of 1, 2, 3 and 4 axes. Its strategies
/// number one more than this to the power of the axes.
const MOST_PARTS: [usize; MOST_AXES] = [64, 16, 6, 4];

/// For each class, whether the search may cut it. What a pin cuts always may be. `shares` is how many
/// devices and microbatches could share the batch.
pub(crate) fn open_classes(flow: &Flow, classes: &Classes, pinned: &Pinned, axes: usize, shares: u64) -> Vec<bool> {
    let of_operator = |operator| {
        let refined = &flow.node(operator).refined;
        let own = refined.cuttable().filter(|&factor| refined.rule.factors[factor].kind != FactorKind::Routed);
        own.map(|factor| classes.of_factor(flow, operator, factor)).collect()
    };
    let of_root = |root: TensorId| flow.shapes[root].part_ids().map(|part| classes.of_part(root, part)).collect();
    let mut groups: Vec<Vec<ClassId>> = flow.planned().map(of_operator).collect();
    let mut open = vec![false; classes.classes.len()];
    // The batch cuts the same work as a window does but needs no halo, and channels as a kernel does but cut the input too.
    let samples = classes.samples();
    let batch_suffices = samples.is_some_and(|samples| samples.is_multiple_of(shares) || samples / 16 >= shares);
    let is_needless = |class: &Class| class.is_kernel || (class.is_windowed && batch_suffices);
    groups.iter().flatten().for_each(|&class| open[class] = !is_needless(&classes.classes[class]));
    groups.extend(flow.roots.indices().filter(|&tensor| flow.roots[tensor].is_some()).map(of_root));

    // A microbatch may leave one sample of the batch.
    let parts =
        flow.shapes.iter_enumerated().flat_map(|(tensor, shape)| shape.part_ids().map(move |part| (tensor, part)));
    let spent = parts.filter(|&(tensor, part)| flow.shapes[tensor].part(part).size == 1);
    let spent = spent.map(|(tensor, part)| classes.of_part(tensor, part)).collect_vec();
    spent.iter().for_each(|&class| open[class] = false);

    let most = MOST_PARTS[axes.max(1) - 1];
    for group in groups.iter().filter(|group| group.len() > most) {
        let usefulness = |&class: &ClassId| {
            let own = &classes.classes[class];
            (own.meaning != Meaning::Batch, own.is_blocked && own.meaning > Meaning::Position, Reverse(own.size))
        };
        let ranked = group.iter().copied().filter(|&class| open[class]).sorted_by_key(usefulness);
        ranked.skip(most).for_each(|class| open[class] = false);
    }

    let operators = flow.graph.operators.iter().zip(&pinned.operators);
    let inputs = operators
        .filter_map(|(operator, counts)| Some(operator.inputs.iter().copied().zip(counts.as_ref()?)))
        .flatten();
    let tensors = pinned.tensors.iter_enumerated().filter_map(|(tensor, pin)| Some((tensor, pin.as_ref()?.counts())));
    inputs.chain(tensors).for_each(|(tensor, counts): (TensorId, &Counts)| {
        let shape = &flow.shapes[tensor];
        let cut = shape.part_ids().filter(|&part| counts[shape.part(part).dimension] > 1);
        cut.for_each(|part| open[classes.of_part(tensor, part)] = true);
    });
    // A placed table's rows come back cut by batch, whatever the search would choose.
    for (_, lookup) in flow.tables.lookups() {
        flow.shapes[lookup.output]
            .part_ids()
            .take(1)
            .for_each(|part| open[classes.of_part(lookup.output, part)] = true);
    }
    spent.into_iter().for_each(|class| open[class] = false);
    open
}

//! The clean-up that every importer's graph goes through.

mod activation;
mod attention;
mod causal;
mod experts;
mod merge;
mod naming;
mod norm;
mod pattern;
mod prune;
mod rewrite;
mod rotary;
pub(crate) mod simplify;
mod unsort;

use shardwise_graph::Graph;

use crate::{builder::Builder, error::Result};

pub(crate) fn clean_up(mut builder: Builder) -> Result<Graph> {
    // Merging comes second, since it would share the inner values of patterns.
    let rules = [
        simplify::rule,
        attention::fuse,
        rotary::fuse,
        rotary::fuse_halves,
        rotary::fuse_partial,
        norm::fuse,
        norm::fuse_affine,
        norm::fuse_casts,
        norm::fuse_groups,
        activation::fuse_gelu,
        activation::fuse_gated,
        experts::fuse_gathered,
        unsort::fuse,
        experts::fuse,
    ];
    rewrite::sweep(&mut builder, &rules);
    causal::mark(&mut builder);
    builder.graph = prune::unused(builder.graph);
    merge::common(&mut builder.graph);
    name_and_prune(builder)
}

pub(crate) fn name_and_prune(builder: Builder) -> Result<Graph> {
    let mut graph = prune::unused(builder.graph);
    naming::outputs(&mut graph, builder.output_names)?;
    naming::operators(&mut graph);
    Ok(graph)
}

//! Which parameters are trained.

use itertools::Itertools;
use rustc_hash::FxHashSet;
use shardwise_graph::{Graph, Source};

use crate::{
    NamePattern,
    error::{Result, ensure},
};

/// `aliases` pairs a tied parameter's name with its other names, which the globs match too.
pub(crate) fn apply(
    graph: &mut Graph,
    aliases: &[(String, String)],
    freeze: &[String],
    trainable: &[String],
) -> Result<()> {
    let parameters = graph.tensors.iter().filter(|tensor| matches!(tensor.source, Source::Parameter { .. }));
    let mut names = parameters.map(|tensor| (tensor.name.clone(), tensor.name.clone())).collect_vec();
    names.extend_from_slice(aliases);
    let (frozen, trained) = (matching(&names, "--freeze", freeze)?, matching(&names, "--trainable", trainable)?);
    let only_named = frozen.is_empty() && !trained.is_empty();
    for tensor in &mut graph.tensors {
        if let Source::Parameter { trainable } = &mut tensor.source {
            *trainable =
                trained.contains(&tensor.name) || (*trainable && !only_named && !frozen.contains(&tensor.name));
        }
    }
    Ok(())
}

/// The parameters that have a name which one of the globs matches.
fn matching<'a>(names: &'a [(String, String)], flag: &str, globs: &[String]) -> Result<FxHashSet<&'a String>> {
    let mut matched = FxHashSet::default();
    for glob in globs {
        let pattern = NamePattern::new(glob);
        let found = names.iter().filter(|(_, name)| pattern.matches(name)).collect_vec();
        ensure!(!names.is_empty(), "{flag} '{glob}' matches nothing: the model has no parameters");
        ensure!(
            !found.is_empty(),
            "{flag} '{glob}' matches no parameter; a glob must match a whole name, and the nearest are {}",
            pattern.nearest(names.iter().map(|(_, name)| name.as_str()))
        );
        matched.extend(found.into_iter().map(|(parameter, _)| parameter));
    }
    Ok(matched)
}

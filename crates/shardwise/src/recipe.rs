//! Hand-written layouts. A recipe says what each mesh axis is for, and so restricts the choices of the same search.

mod axis_use;

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use shardwise_layout::Mesh;

pub(crate) use self::axis_use::{AxisUse, Zero};
use crate::Recompute;
use crate::space::MOST_AXES;

/// `pp` stages, each data parallel over `dp` times `fsdp` replicas, each of which cuts the sequence `cp` ways and is tensor
/// parallel over `tp` neighbouring devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe {
    pub dp: u64,
    pub fsdp: u64,
    pub cp: u64,
    pub tp: u64,
    pub pp: u64,
    /// So many neighbouring replicas share one set of the experts, and send each other their tokens.
    pub ep: u64,
    /// The ZeRO stage of the `fsdp` replicas or, with none, of the `dp` replicas. 1 cuts the optimizer's state, 2 also
    /// the gradients, 3 also the weights. The default is 3 for `fsdp` and 0 for `dp`. It holds along `cp` too.
    pub zero: Option<u8>,
    /// Between tensor-parallel blocks the sequence is cut, not repeated.
    pub sp: bool,
    /// The samples that a replica takes at a time. The default is all its own, or 1 in a pipeline.
    pub microbatch: Option<u64>,
    /// The chunks of each stage.
    pub interleave: u64,
    pub recompute: Recompute,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct RecipeError(String);

impl Default for Recipe {
    fn default() -> Self {
        let (microbatch, recompute) = (None, Recompute::None);
        Self { dp: 1, fsdp: 1, cp: 1, tp: 1, pp: 1, ep: 1, zero: None, sp: false, microbatch, interleave: 1, recompute }
    }
}

impl Recipe {
    pub fn devices(&self) -> u64 {
        [self.dp, self.fsdp, self.cp, self.tp, self.pp].into_iter().fold(1, u64::saturating_mul)
    }

    /// How many microbatches a global batch makes.
    pub fn microbatches(&self, samples: u64) -> u64 {
        let size = self.microbatch.or((self.pp > 1).then_some(1));
        size.map_or(1, |size| samples.div_ceil(size.saturating_mul(self.dp).saturating_mul(self.fsdp)).max(1))
    }

    /// How much of `ep` lies among the `dp` replicas, and how much among the nearer `fsdp` ones.
    fn expert_groups(&self) -> [u64; 2] {
        let inner = self.ep.min(self.fsdp).max(1);
        [(self.ep / inner).max(1), inner]
    }

    /// Whether the groups of `ep` are made of whole replicas.
    fn has_whole_groups(&self) -> bool {
        let [outer, inner] = self.expert_groups();
        outer * inner == self.ep && self.dp.is_multiple_of(outer) && self.fsdp.is_multiple_of(inner)
    }

    /// Whether it makes a mesh that can be searched.
    pub(crate) fn is_valid(&self) -> bool {
        self.has_whole_groups() && self.groups().count() <= MOST_AXES
    }

    /// Why it cannot be laid on a model whose layers have at most so many experts.
    pub(crate) fn check_experts(&self, experts: u64) -> Result<(), RecipeError> {
        let cure = match self.ep {
            _ if !self.has_whole_groups() => {
                "ep takes no devices of its own, so it must divide fsdp, or be fsdp times a divisor of dp".to_owned()
            }
            _ if !self.is_valid() => {
                format!("it needs more than {MOST_AXES} axes; leave out one of dp, fsdp, cp, tp and ep")
            }
            2.. if experts == 1 => "the model has no routed experts that are recognised; leave ep out".to_owned(),
            ep if ep > experts => format!("the model has only {experts} experts in a layer; lower ep"),
            _ => return Ok(()),
        };
        Err(RecipeError(format!("the recipe {self} cannot be: {cure}")))
    }

    /// Outermost first, with no group of one.
    fn groups(&self) -> impl Iterator<Item = (u64, AxisUse)> {
        let zero = Zero::Stage(self.zero.unwrap_or(if self.fsdp > 1 { 3 } else { 0 }));
        let of_dp = if self.fsdp > 1 { Zero::Stage(0) } else { zero };
        let [outer, inner] = self.expert_groups();
        let groups = [
            (self.dp / outer, AxisUse::Data { zero: of_dp, routes: false }),
            (outer, AxisUse::Data { zero: of_dp, routes: true }),
            (self.fsdp / inner, AxisUse::Data { zero, routes: false }),
            (inner, AxisUse::Data { zero, routes: true }),
            (self.cp, AxisUse::Context { zero }),
            (self.tp, AxisUse::Tensor { sequence: self.sp }),
        ];
        groups.into_iter().filter(|&(size, _)| size > 1)
    }

    /// An axis for each group.
    pub(crate) fn mesh(&self) -> Mesh {
        let sizes = self.groups().map(|(size, _)| size).pad_using(1, |_| 1);
        Mesh::new(sizes.collect_vec()).expect("a recipe is checked against the cluster's size first")
    }

    /// What each axis of a stage's mesh is for, if the groups are made of whole axes.
    pub(crate) fn on(&self, mesh: &Mesh) -> Option<Vec<AxisUse>> {
        let mut groups = self.groups();
        let (mut left, mut current) = (1, AxisUse::Data { zero: Zero::Stage(0), routes: false });
        let use_of = |&size: &u64| {
            if left == 1 && size > 1 {
                (left, current) = groups.next()?;
            }
            left = left.is_multiple_of(size).then_some(left / size)?;
            Some(current)
        };
        mesh.sizes().iter().map(use_of).collect::<Option<_>>().filter(|_| mesh.devices() == self.devices() / self.pp)
    }
}

impl FromStr for Recipe {
    type Err = RecipeError;

    fn from_str(text: &str) -> Result<Self, RecipeError> {
        let text = text.to_ascii_lowercase();
        let mut recipe = Self::default();
        let mut seen = Vec::new();
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let fail = |cure: &str| RecipeError(format!("'{item}' in the recipe: {cure}"));
            let (key, value) = item.split_once('=').ok_or_else(|| fail("write key=number, as in fsdp=8,tp=8"))?;
            let key = key.trim();
            let within = |range: std::ops::RangeInclusive<u64>, cure| {
                value.trim().parse().ok().filter(|n| range.contains(n)).ok_or_else(|| fail(cure))
            };
            let count = || within(1..=u64::MAX, "give a number of devices, 1 or more");
            match key {
                _ if seen.contains(&key) => return Err(fail("the key is given twice; keep one")),
                "dp" => recipe.dp = count()?,
                "fsdp" => recipe.fsdp = count()?,
                "cp" => recipe.cp = count()?,
                "tp" => recipe.tp = count()?,
                "pp" => recipe.pp = count()?,
                "ep" => recipe.ep = count()?,
                "microbatch" => recipe.microbatch = Some(within(1..=u64::MAX, "give a number of samples, 1 or more")?),
                "interleave" => recipe.interleave = within(1..=u64::MAX, "give the chunks of each stage, 1 or more")?,
                "recompute" => {
                    let named = Recompute::ALL.into_iter().find(|own| own.name() == value.trim());
                    recipe.recompute = named.ok_or_else(|| fail("recompute is none, selective or full"))?;
                }
                "zero" => recipe.zero = Some(within(0..=3, "the ZeRO stages are 0, 1, 2 and 3")? as u8),
                "sp" => recipe.sp = within(0..=1, "sp is 0 or 1")? == 1,
                _ => {
                    return Err(fail(
                        "the keys are dp, fsdp, cp, tp, pp, ep, zero, sp, microbatch, interleave and recompute",
                    ));
                }
            }
            seen.push(key);
        }
        match recipe {
            _ if seen.is_empty() => Err(RecipeError("the recipe is empty: write one such as fsdp=8,tp=8".into())),
            Self { fsdp: 2.., zero: Some(0), .. } => Err(RecipeError("fsdp with zero=0 cuts nothing: use dp".into())),
            Self { pp: 1, interleave: 2.., .. } => {
                Err(RecipeError("interleave is for pipelines: add pp, or leave it out".into()))
            }
            _ => Ok(recipe),
        }
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items = [
            (self.dp > 1 || self.devices() == 1).then_some(("dp", self.dp)),
            (self.fsdp > 1).then_some(("fsdp", self.fsdp)),
            (self.cp > 1).then_some(("cp", self.cp)),
            (self.tp > 1).then_some(("tp", self.tp)),
            (self.pp > 1).then_some(("pp", self.pp)),
            (self.ep > 1).then_some(("ep", self.ep)),
            self.zero.map(|zero| ("zero", zero.into())),
            self.sp.then_some(("sp", 1)),
            self.microbatch.map(|size| ("microbatch", size)),
            (self.interleave > 1).then_some(("interleave", self.interleave)),
        ];
        let items = items.into_iter().flatten().map(|(key, value)| format!("{key}={value}"));
        let recompute = (self.recompute != Recompute::None).then(|| format!("recompute={}", self.recompute.name()));
        write!(f, "{}", items.chain(recompute).format(","))
    }
}

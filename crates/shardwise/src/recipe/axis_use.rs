//! What a mesh axis is for under a recipe, and so which cuts it allows.

use itertools::Itertools;
use shardwise_layout::Placement;

use crate::classes::Meaning;
use crate::space::Cuttable;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AxisUse {
    Data { zero: Zero, routes: bool },
    Context { zero: Zero },
    Tensor { sequence: bool },
}

/// How parameters are stored along an axis that repeats them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Zero {
    /// As the solver likes, each on its own.
    Free,
    Stage(u8),
}

impl AxisUse {
    pub fn zero(self) -> Option<Zero> {
        match self {
            Self::Data { zero, .. } | Self::Context { zero } => Some(zero),
            Self::Tensor { .. } => None,
        }
    }

    pub fn with_free_storage(mut self) -> Self {
        if let Self::Data { zero, .. } | Self::Context { zero } = &mut self {
            *zero = Zero::Free;
        }
        self
    }

    /// What an operator with these factors may do on the axis.
    pub fn for_operator(self, factors: &[Cuttable], mixes_positions: bool) -> Vec<Placement> {
        let routes = matches!(self, Self::Data { routes: true, .. }) && factors.iter().any(|own| own.is_routed);
        let cuts = |wanted: &dyn Fn(&Cuttable) -> bool| {
            factors
                .iter()
                .filter(|own| own.is_routed == routes && wanted(own))
                .map(|own| Placement::cut(own.id))
                .collect_vec()
        };
        let meaning = |meaning| cuts(&|own| own.meaning == meaning);
        let required = match self {
            Self::Data { .. } => meaning(Meaning::Batch),

            // Attention gathers its keys, or trades the sequence for the heads.
            Self::Context { .. } if mixes_positions => [meaning(Meaning::Position), meaning(Meaning::Other)].concat(),
            Self::Context { .. } => meaning(Meaning::Position),
            Self::Tensor { .. } if factors.iter().any(|own| own.in_weight) => cuts(&|own| own.in_weight),
            Self::Tensor { sequence: true } if !meaning(Meaning::Residual).is_empty() => meaning(Meaning::Position),
            Self::Tensor { .. } => return [vec![Placement::Repeated], meaning(Meaning::Other)].concat(),
        };
        if required.is_empty() { vec![Placement::Repeated] } else { required }
    }

    /// The parts of a shared tensor that the axis may cut.
    pub fn for_tensor(self, parts: &[Cuttable], is_parameter: bool) -> Vec<Cuttable> {
        let allowed = |own: &&Cuttable| match (self, own.meaning) {
            (Self::Data { .. }, meaning) => meaning == Meaning::Batch,
            (Self::Context { .. }, meaning) => meaning == Meaning::Position,
            (Self::Tensor { .. }, Meaning::Batch) => false,
            (Self::Tensor { sequence }, Meaning::Position) => sequence,
            (Self::Tensor { .. }, Meaning::Residual) => is_parameter,
            (Self::Tensor { .. }, Meaning::Other) => true,
        };
        parts.iter().filter(allowed).copied().collect()
    }
}

//! Every decision of a plan.

use index_vec::IndexVec;
use shardwise_graph::{OperatorId, TensorId};
use shardwise_layout::{Layout, Layouts, Mesh, PartId, Strategy};

use crate::{Element, Staging};

#[derive(Clone, Debug)]
pub struct Sharding {
    pub mesh: Mesh,
    /// For each planned operator.
    pub strategies: IndexVec<OperatorId, Option<Strategy>>,
    /// For each root that is used.
    pub holdings: IndexVec<TensorId, Option<Holding>>,
    pub staging: Staging,
}

/// The one copy of a tensor that its consumers read, and into which their gradients are summed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Holding {
    pub used: Layouts,
    pub storage: Storage,
}

/// How a tensor is held while it is not in use. Each layout only adds cuts to the one before, starting from the layout
/// in use. Data parallel adds none, ZeRO cuts `state`, and FSDP cuts both.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Storage {
    /// Between the forward and the backward pass.
    pub rest: Layout,
    /// Between steps: a parameter's stored value, its gradient and the optimizer's state.
    pub state: Layout,
    /// The gradient also has a buffer of its own before it is cut, as in ZeRO's first stage. Microbatches add to that one.
    pub whole_gradient: bool,
}

impl Holding {
    /// Held as it is used.
    pub fn plain(used: Layouts) -> Self {
        let rest = used.value.summed();
        Self { used, storage: Storage { state: rest.clone(), rest, whole_gradient: false } }
    }

    /// Always in this layout, and so is its gradient.
    pub fn fixed(layout: Layout) -> Self {
        Self::plain(Layouts { value: layout.clone(), gradient: layout })
    }

    pub fn renumber(&self, part_of: impl Fn(PartId) -> PartId) -> Self {
        let Storage { rest, state, whole_gradient } = &self.storage;
        let storage =
            Storage { rest: rest.renumber(&part_of), state: state.renumber(&part_of), whole_gradient: *whole_gradient };
        Self { used: self.used.renumber(part_of), storage }
    }

    /// Whether the backward pass must gather the tensor again.
    pub fn is_gathered_again(&self) -> bool {
        self.storage.rest.cut_axes() != self.used.value.cut_axes()
    }

    /// Whether a parameter that the backward pass reads has a copy at rest, or is made again from its stored value.
    pub fn has_copy_at_rest(&self, element: Element) -> bool {
        self.storage.rest != self.storage.state
            || (element.stored_dtype() != element.dtype && !self.is_gathered_again())
    }
}

//! The meshes worth trying on a cluster.

use itertools::Itertools;
use shardwise_cost::Cluster;
use shardwise_layout::{Mesh, divisors};

/// Every mesh with this many axes, none of size 1 unless it is the only one.
pub(crate) fn with_axes(devices: u64, axes: usize) -> Vec<Mesh> {
    let split_first = |sizes: Vec<u64>| {
        let inner = divisors(sizes[0]).into_iter().filter(|&inner| 1 < inner && inner < sizes[0]);
        inner.map(|inner| [&[sizes[0] / inner, inner], &sizes[1..]].concat()).collect_vec()
    };
    let all = (1..axes).fold(vec![vec![devices]], |all, _| all.into_iter().flat_map(split_first).collect());
    all.into_iter().map(mesh).collect()
}

/// With repeats, smallest first.
pub(super) fn primes(mut number: u64) -> Vec<u64> {
    let mut primes = Vec::new();
    for divisor in divisors(number).into_iter().skip(1) {
        while number.is_multiple_of(divisor) {
            number /= divisor;
            primes.push(divisor);
        }
    }
    primes
}

pub(crate) fn mesh(sizes: Vec<u64>) -> Mesh {
    Mesh::new(sizes).expect("the sizes divide the cluster's")
}

/// Two neighbouring axes that lie on the same level's links do the same in either order, so only one order is tried.
pub(super) fn is_first_order(mesh: &Mesh, cluster: &Cluster) -> bool {
    (0..mesh.rank() - 1).all(|axis| is_first_order_at(mesh, axis, cluster))
}

/// The same for one axis and the next.
pub(super) fn is_first_order_at(mesh: &Mesh, axis: usize, cluster: &Cluster) -> bool {
    let units = cluster.levels.iter().scan(1u64, |unit, level| {
        *unit = unit.saturating_mul(level.size);
        Some(*unit)
    });
    let mut units = units.filter(|&unit| unit < cluster.devices);
    let (outer, inner, stride) = (mesh.sizes()[axis], mesh.sizes()[axis + 1], mesh.stride(axis + 1));
    outer >= inner || !units.all(|unit| stride.is_multiple_of(unit) || unit.is_multiple_of(stride * inner * outer))
}

/// The mesh in which `inner` of an axis's devices are an axis of their own, after it.
pub(super) fn split(coarse: &Mesh, axis: usize, inner: u64) -> Mesh {
    let sizes = coarse.sizes();
    mesh([&sizes[..axis], &[sizes[axis] / inner, inner], &sizes[axis + 1..]].concat())
}

/// The meshes that join two neighbouring axes of this one.
pub(super) fn coarser(fine: &Mesh) -> impl Iterator<Item = Mesh> + '_ {
    let sizes = fine.sizes();
    (1..sizes.len()).map(move |at| mesh([&sizes[..at - 1], &[sizes[at - 1] * sizes[at]], &sizes[at + 1..]].concat()))
}

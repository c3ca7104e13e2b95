//! Kernel and collective times, against what the hardware allows and what the algorithms imply.

use itertools::{Itertools, iproduct};
use shardwise_cost::{Cluster, Network, Work, preset_names};
use shardwise_graph::DType;
use shardwise_layout::Collective::{AllGather, AllReduce, AllToAll, Permute, ReduceScatter};
use shardwise_layout::{Axes, Collective, Mesh};

use crate::clusters::from_text;

/// Large enough that latency does not show.
const HUGE: f64 = 1e15;

fn network(preset: &str, mesh: &str) -> Network {
    let mesh: Mesh = mesh.parse().unwrap();
    Network::new(&Cluster::load(&format!("{preset}:{}", mesh.devices())).unwrap(), &mesh)
}

/// Bytes per second along the first axis.
fn rate(preset: &str, mesh: &str, collective: Collective) -> f64 {
    HUGE / network(preset, mesh).seconds(collective, Axes::of(0), HUGE)
}

#[track_caller]
fn assert_near(value: f64, expected: f64) {
    assert!((value / expected - 1.0).abs() < 0.02, "{value} is not {expected}");
}

#[test]
fn kernels_follow_the_roofline() {
    let device = Cluster::load("h100:1").unwrap().device;
    let seconds = |flops, bytes| device.seconds(&Work { flops, dtype: DType::Bf16, bytes, kernels: 1 });
    assert_eq!(seconds(0.0, 0.0), 0.0);
    assert_near(seconds(1.0, 1.0), device.kernel_seconds);
    assert_near(seconds(989e12, 1e9), 1.0 / device.compute_efficiency);
    assert_near(seconds(1e9, 3.35e12), 1.0 / device.memory_efficiency);
    assert!(seconds(1e12, 1e6) < seconds(1e12, 2e6) && seconds(1e6, 1e9) < seconds(2e6, 1e9));
    assert!(device.peak_flops(DType::F32) < device.peak_flops(DType::F16) / 10.0);
}

#[test]
fn a_group_uses_the_nic_of_each_of_its_members() {
    let nic = 25e9 * 0.92;
    for (mesh, members, size) in [("16x8", 1.0, 16.0), ("32x4", 2.0, 32.0), ("128", 8.0, 128.0), ("20", 4.0, 20.0)] {
        assert_near(rate("a100", mesh, AllReduce), members * nic / (2.0 * (size - 1.0) / size));
        assert_near(rate("a100", mesh, AllToAll), 0.8 * nic / ((size - members) / size));
        assert_near(rate("a100", mesh, Permute), 0.8 * nic);
    }
}

#[test]
fn without_a_switch_a_pair_has_one_link_of_seven() {
    assert_near(rate("ascend-910b", "2", Permute), 28e9 * 0.65);
    assert_near(rate("ascend-910b", "8", AllReduce), 4.0 * rate("ascend-910b", "2", AllReduce));
}

#[test]
fn a_long_ring_pays_for_every_step_and_a_tree_does_not() {
    let seconds = |collective| network("h100", "4096").seconds(collective, Axes::of(0), 1e3);
    assert_near(seconds(ReduceScatter), 4095.0 * 1.5e-6);
    assert!(seconds(AllReduce) < seconds(ReduceScatter) / 10.0);
}

#[test]
fn latency_grows_with_the_logarithm_of_the_nodes() {
    let latency = |nodes| network("h100", &format!("{nodes}x8")).seconds(AllReduce, Axes::of(0), 0.0);
    assert!(latency(4) > latency(2));
    assert_near(latency(1024) - latency(512), latency(4) - latency(2));
}

fn small_meshes() -> impl Iterator<Item = Mesh> {
    iproduct!([1, 2, 3, 5, 8], [1, 2, 3, 4, 6], [1, 2, 3, 4, 7, 16]).map(|(a, b, c)| Mesh::new([a, b, c]).unwrap())
}

#[test]
fn levels_and_rates_agree_with_listing_every_group() {
    let level = |name, size, rate| {
        format!("[[level]]\nname = '{name}'\n{size}\nbandwidth = '{rate}'\nefficiency = 1\nlatency = '0s'\n")
    };
    let levels = [("node", "size = 4", "1 PB/s"), ("cluster", "size = 6", "1 GB/s"), ("wan", "", "1 MB/s")];
    let levels = levels.map(|(name, size, rate)| level(name, size, rate)).concat();
    let cluster = from_text(&format!("preset = 'a100'\ndevices = 1000\n{levels}")).unwrap();
    for mesh in small_meshes() {
        let network = Network::new(&cluster, &mesh);
        for axes in mesh.axes().subsets() {
            let ranks = mesh.sizes().iter().map(|&size| 0..size).multi_cartesian_product().zip(0u64..);
            let others = |place: Vec<u64>| (mesh.axes() - axes).iter().map(|axis| place[axis]).collect_vec();
            let groups = ranks.map(|(place, rank)| (others(place), rank)).into_group_map();
            let fewest = |unit: u64| {
                let counts = groups.values().flat_map(|group| group.iter().counts_by(|rank| rank / unit).into_values());
                counts.min().unwrap() as f64
            };
            let size = mesh.group_size(axes) as f64;
            let crossed = [4, 24].into_iter().filter(|&unit| fewest(unit) < size).count();
            assert_eq!(network.level(axes), crossed, "{mesh} {axes:?}");
            if crossed > 0 {
                let pooled = if crossed == 1 { fewest(4) * 1e9 } else { fewest(24) * 1e6 };
                assert_near(network.seconds(AllGather, axes, pooled), size - 1.0);
            }
        }
    }
}

#[test]
fn all_reduce_is_never_worse_than_its_two_halves() {
    for (preset, mesh) in iproduct!(preset_names(), small_meshes().collect_vec()) {
        let network = network(preset, &mesh.to_string());
        for (axes, bytes) in iproduct!(mesh.axes().subsets(), [4.0, 1e5, 1e7, 1e10]) {
            let size = mesh.group_size(axes) as f64;
            let halves = network.seconds(ReduceScatter, axes, bytes) + network.seconds(AllGather, axes, bytes / size);
            assert!(network.seconds(AllReduce, axes, bytes) <= halves, "{preset} {mesh} {axes:?}");
            for collective in [AllGather, ReduceScatter, AllReduce, AllToAll, Permute] {
                let [less, more] = [bytes, 2.0 * bytes].map(|bytes| network.seconds(collective, axes, bytes));
                assert!(if size == 1.0 { more == 0.0 } else { 0.0 < less && less < more && more < 2.0 * less });
            }
        }
    }
}

#[test]
fn a_mesh_may_have_31_axes() {
    let network = network("h100", &["1"; 11].into_iter().chain(["2"; 20]).join("x"));
    assert_eq!((network.level(Axes::of(28)), network.level(Axes::of(27))), (0, 1));
    let node = (28..31).collect();
    assert_eq!(network.seconds(AllGather, node, 1e6), self::network("h100", "8").seconds(AllGather, Axes::of(0), 1e6));
}

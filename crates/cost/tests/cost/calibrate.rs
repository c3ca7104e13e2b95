//! Timings that a known cluster would give, and logs in the forms of nccl-tests, back to cluster files.

use itertools::{Itertools, iproduct};
use shardwise_cost::Cluster;
use shardwise_cost::calibrate::{
    CollectiveTime, DeviceTimes, KernelTime, Timings, cluster_file, errors, predictions, read_nccl_tests,
};
use shardwise_layout::Collective::{self, AllGather, AllReduce, AllToAll, Permute, ReduceScatter};

use crate::clusters::from_text;

const ALL: [Collective; 5] = [AllGather, ReduceScatter, AllReduce, AllToAll, Permute];
const LAB: &str = "devices = 64
    [device]
    memory = '48 GiB'\nmemory_bandwidth = '900 GB/s'\nbf16_flops = '400 TFLOPS'\nfp32_flops = '40 TFLOPS'
    [[level]]
    name = 'node'\nsize = 4\nbandwidth = '120 GB/s'\nstartup = '11us'\nlatency = '3us'\nall_reduce_bandwidth = '95 GB/s'
    [[level]]
    name = 'cluster'\nbandwidth = '50 Gb/s'\nlatency = '9us'\nstep_latency = '6us'";

fn times(cluster: &Cluster, kinds: &[Collective], groups: &[(u64, u64)], first_power: u32) -> Vec<CollectiveTime> {
    let all = iproduct!(groups, kinds, (first_power..=30).step_by(2));
    let all = all.map(|(&(nodes, per_node), &collective, power)| CollectiveTime {
        collective,
        nodes,
        per_node,
        bytes: 1 << power,
        seconds: 0.0,
    });
    let all = all.collect_vec();
    all.iter().zip(predictions(cluster, &all)).map(|(&time, seconds)| CollectiveTime { seconds, ..time }).collect()
}

fn device_times(cluster: &Cluster) -> DeviceTimes {
    let works = [(true, 1e12, 4e8), (true, 1e11, 1e8), (false, 1e12, 8e8), (false, 0.0, 1e9), (false, 0.0, 12.0)];
    let kernels = works.map(|(is_bf16, flops, bytes)| {
        let time = KernelTime { is_bf16, flops, bytes, seconds: 0.0 };
        KernelTime { seconds: cluster.device.seconds(&time.work()), ..time }
    });
    let name = "a \"new\" GPU".into();
    DeviceTimes { name, is_cpu: false, memory_bytes: 48 << 30, host_bandwidth: 2e10, kernels: kernels.into() }
}

fn worst(cluster: &Cluster, times: &[CollectiveTime]) -> f64 {
    errors(cluster, times).into_iter().fold(0.0, f64::max)
}

#[test]
fn timings_of_a_known_cluster_recover_it_despite_outliers() {
    let lab = from_text(LAB).unwrap();
    let mut collectives = times(&lab, &ALL, &[(1, 2), (1, 4), (2, 1), (2, 4), (8, 4)], 12);
    collectives.iter_mut().step_by(17).for_each(|time| time.seconds *= 5.0);
    let device = device_times(&lab);
    let timings =
        Timings { sources: vec!["two\nlines".into()], node_size: 4, device: Some(device.clone()), collectives };
    for preset in [None, Some("h100"), Some("cpu")] {
        let text = cluster_file(&timings, preset, None).unwrap();
        let found = from_text(&text).unwrap();
        assert_eq!((found.devices, found.node_size(), found.device.memory_bytes), (32, 4, 48 << 30));
        let unseen = times(&lab, &ALL, &[(1, 3), (4, 2), (16, 4)], 11);
        assert!(worst(&found, &unseen) < 0.02, "{text}");
        for time in &device.kernels {
            assert!((found.device.seconds(&time.work()) / time.seconds - 1.0).abs() < 0.01, "{text}");
        }
        assert!(preset != Some("h100") || found.device.bf16_flops == 989e12, "{text}");
    }
}

#[test]
fn what_the_timings_leave_open_is_not_made_up() {
    let calibrated = |truth: &Cluster, kind| {
        let timings = Timings { node_size: 8, collectives: times(truth, &[kind], &[(1, 8)], 12), ..Timings::default() };
        from_text(&cluster_file(&timings, Some("h100"), None).unwrap()).unwrap()
    };
    // The switch's all-reduce is faster than the links, and must not be taken for them.
    let h100 = Cluster::load("h100:8").unwrap();
    assert!(worst(&calibrated(&h100, AllReduce), &times(&h100, &ALL, &[(1, 8), (2, 8)], 20)) < 0.02);
    // Nor may slow links keep it.
    let pcie = from_text("preset = 'h100'\ndevices = 8\n[[level]]\nname = 'node'\nbandwidth = '20 GB/s'").unwrap();
    for kind in [AllReduce, AllGather] {
        assert!(worst(&calibrated(&pcie, kind), &times(&pcie, &ALL, &[(1, 8)], 24)) < 0.05, "{kind:?}");
    }
    let alone = Timings { node_size: 1, device: Some(device_times(&h100)), ..Timings::default() };
    let text = cluster_file(&alone, None, None).unwrap();
    assert_eq!(from_text(&text).unwrap().devices, 1);
    assert!(from_text(&text.replace("devices = 1", "devices = 8")).unwrap_err().contains("only 1 of 8"));
    let text = cluster_file(&alone, Some("h100"), None).unwrap();
    assert_eq!(from_text(&text.replace("devices = 1", "devices = 8")).unwrap().levels, h100.levels);
}

/// A log of 1 MiB in 50 us and 1 GiB in 8,000 us on `hosts` x 2 ranks, with the columns of that year.
fn log(collective: Collective, year: u32, hosts: u64, is_checked: bool) -> String {
    let (ranks, is_new) = (2 * hosts, year >= 2023);
    let others = 1.0 - 1.0 / ranks as f64;
    let (program, shards, op, bus) = match collective {
        AllReduce => ("all_reduce", 1, "sum", 2.0 * others),
        AllGather => ("all_gather", ranks, if is_new { "none" } else { "" }, others),
        ReduceScatter => ("reduce_scatter", ranks, "sum", others),
        AllToAll => ("alltoall", ranks, if is_new { "none" } else { "" }, others),
        Permute => ("sendrecv", 1, if is_new { "sum" } else { "" }, 1.0),
    };
    let mut text = if year >= 2025 { format!("# Collective test starting: {program}_perf\n") } else { String::new() };
    text += "# nThread 1 nGpus 1 minBytes 8 maxBytes 1073741824 step: 2(factor) warmup iters: 5\n# Using devices\n";
    for rank in 0..ranks {
        let (group, host, device) = (if is_new { "Group  0 " } else { "" }, rank / 2, rank % 2);
        text +=
            &format!("#  Rank {rank:2} {group}Pid     71 on     10-{host} device  {device} [0x1{device}] H100 SXM\n");
    }
    let (column, root, fine) = if is_new { ("root", "    -1", "0") } else { ("", "", "2e-07") };
    text +=
        &format!("#\n#  size  count  type  redop  {column}  time  algbw  busbw #wrong  time  algbw  busbw #wrong\n");
    let checks = [is_checked, is_checked && ![AllToAll, Permute].contains(&collective)];
    let [first, second] = checks.map(|is_checked| if is_checked { fine } else { "N/A" });
    for (bytes, micros) in [(0u64, 0.2), (1 << 20, 50.0), (1 << 30, 8000.0)] {
        let rate = bytes as f64 / micros / 1e3;
        text += &format!("{bytes:12}  {:12}     float  {op:>6}{root}", bytes / 4 / shards);
        text += &format!("  {micros:7.1}  {rate:6.2}  {:6.2}  {first}     77.7  1.00  1.00  {second}\n", rate * bus);
    }
    text + "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 41.5 \n#\n"
}

fn read(name: &str, text: &str) -> Result<Timings, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), text).unwrap();
    read_nccl_tests(&[folder.path().join(name)]).map_err(|error| error.to_string())
}

fn due(collective: Collective, nodes: u64) -> Vec<CollectiveTime> {
    let time = |(bytes, seconds)| CollectiveTime { collective, nodes, per_node: 2, bytes, seconds };
    [(1 << 20, 50e-6), (1 << 30, 8e-3)].map(time).into()
}

#[test]
fn every_version_of_a_log_reads_the_same_however_it_was_saved() {
    let noise = "10-0:71:71 [0] NCCL INFO Launch mode Parallel, 8 16 float 3\n";
    for (collective, year, hosts) in iproduct!(ALL, [2021, 2023, 2025], [1, 2]) {
        let clean = log(collective, year, hosts, true);
        let broken = clean.replace("     50.0", &format!("{noise}{noise}     50.0"));
        let tagged = |tag: &str| broken.lines().map(|line| format!("{tag}{line}\r\n")).collect::<String>();
        let cut_short =
            format!("\u{feff}NCCL version 2.27.3\n{noise}{clean}  2147483648  536870912  float  sum  -1  16");
        for text in [&clean, &broken, &tagged("[1,0]<stdout>:"), &tagged(" 0: "), &tagged("10-0: "), &cut_short] {
            assert_eq!(read("out.txt", text).unwrap().collectives, due(collective, hosts), "{text}");
        }
    }
}

#[test]
fn runs_are_told_apart_in_one_file() {
    let broadcast = log(AllGather, 2023, 2, true).replace("    -1", "     0");
    let second =
        (4..8).map(|at| format!("# Rank {at} Group 1 Pid 7 on 10-{} device {at} [0x2] H100\n", at % 2)).join("");
    let rails = log(AllReduce, 2025, 2, true).replace("#\n#  size", &format!("{second}#  size"));
    let unchecked = format!("+ ./build/alltoall_perf -c 0\n{}", log(AllToAll, 2023, 1, false));
    let timings =
        read("all_gather.log", &[broadcast, rails, unchecked, log(AllGather, 2023, 1, false)].concat()).unwrap();
    assert_eq!(timings.collectives, [due(AllReduce, 2), due(AllToAll, 1), due(AllGather, 1)].concat());
    assert_eq!(timings.node_size, 4);
    assert!(timings.sources[0].contains("left out"));
}

#[test]
fn a_log_that_cannot_be_trusted_names_the_cause() {
    let good = log(AllReduce, 2023, 2, true);
    let without = |word: &str| good.lines().filter(|line| !line.contains(word)).join("\n");
    for (text, words) in [
        (String::new(), "no timings"),
        (without("#"), "keep the lines"),
        (without("Rank  3"), "different numbers"),
        (without("10-1"), "the 2 ranks"),
        (good.replace("10-1", "10-0"), "own host name"),
        (good.replace(" time ", " cputime "), "-C"),
        (good.replace("    -1", "     0"), "no run of all_reduce"),
        (log(AllGather, 2023, 2, false), "allgather or alltoall"),
    ] {
        let message = read("out.txt", &text).unwrap_err();
        assert!(message.contains(words), "{message}");
    }
    let (large, small) =
        (read("out.txt", &good).unwrap(), good.replace("     1048576 ", " 0 ").replace("1073741824 ", "0 "));
    assert!(read("out.txt", &small).unwrap_err().contains("before its first timing"));
    let mut tiny = large.clone();
    tiny.collectives.iter_mut().for_each(|time| time.bytes >>= 12);
    for (timings, preset, node_size, words) in [
        (&large, None, None, "--preset h100"),
        (&large, Some("h100"), Some(1), "2 devices were timed"),
        (&large, Some("h100"), Some(3), "does not divide"),
        (&tiny, Some("h100"), None, "-e 1G"),
    ] {
        let message = cluster_file(timings, preset, node_size).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

//! `shardwise calibrate`, as far as it goes without Python.

use std::fs;

use crate::*;

pub const LOG: &str = "\
#  Rank  0 Group  0 Pid   4100 on      gpu-a device  0 [0x18] NVIDIA H100 80GB HBM3
#  Rank  1 Group  0 Pid   4101 on      gpu-b device  0 [0x18] NVIDIA H100 80GB HBM3
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
     1048576        262144     float     sum      -1    200.0    5.24    5.24      0    200.0    5.24    5.24      0
  1073741824     268435456     float     sum      -1   100000   10.74   10.74      0   100000   10.74   10.74      0
";

#[test]
fn a_log_becomes_a_cluster_that_plans() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("run.log"), LOG).unwrap();
    let run = |words: &str| shardwise_in(folder.path(), words.split(' '));
    let unsized_node = run("calibrate run.log --preset H100 -o lab.toml");
    assert!(unsized_node.status == 2 && unsized_node.error.contains("--node-size"), "{}", unsized_node.error);

    let outcome = run("calibrate run.log --preset H100 --node-size 8 -o lab.toml");
    assert_eq!((outcome.status, &outcome.out), (0, &fs::read_to_string(folder.path().join("lab.toml")).unwrap()));
    let cluster = shardwise::Cluster::load(folder.path().join("lab.toml").to_str().unwrap()).unwrap();
    assert!(cluster.devices == 16 && (10.6e9..11e9).contains(&cluster.levels[1].bandwidth), "{}", outcome.out);
    let model = format!("{ROOT}/examples/decoder-1b.toml");
    let words = "--cluster lab.toml:32 --dim batch=32 --dim seq=128 --recipe fsdp=32".split(' ');
    assert_eq!(shardwise_in(folder.path(), ["plan", &model].into_iter().chain(words)).status, 0);
}

#[test]
fn timing_says_that_it_needs_python() {
    let outcome = shardwise("calibrate");
    assert!(outcome.status == 2 && outcome.error.contains("needs the Python package"), "{}", outcome.error);
}

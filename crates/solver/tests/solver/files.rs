//! Problem files as people and programs write them.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use shardwise_solver::{Choice, Instance, Problem, Watch};

const CLEAN: &str = r#"{"problem":{"nodes":{"costs":[[1,9],[7,2,30]],"usages":[[8,1],[2,5,1]],"intervals":[[0,2],[1,3]]},"edges":{"nodes":[[0,1]],"costs":[[5,0,0,0,4,0]]},"usage_limit":10}}"#;

fn solved(file: impl Read) -> (Vec<usize>, u128) {
    let (best, _) = Instance::read(file).unwrap().solve(Watch::default()).unwrap();
    assert_eq!(best.cost, best.lower_bound);
    (best.choices, best.cost)
}

fn gzip(text: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_spelling_gives_the_same_answer() {
    let reordered = r#" { "note": "{]", "problem": { "usage_limit": 1e+1, "name": "a \" ]",
        "edges": {"costs": [ [5.0, 0, 0, 0, 4, 0 ] ], "nodes": [ [ 0, 1 ] ]},
        "nodes": {"intervals": [[-7, 2], [1, 3]], "usages": [[8, 1], [2, 5, 1]], "costs": [[1, 9], [7, 2, 30]]} } }
    "#;
    let (head, tail) = CLEAN.as_bytes().split_at(40);
    let files = [
        CLEAN.into(),
        reordered.replace('\n', "\r\n").into(),
        format!("\u{feff}{CLEAN}").into(),
        gzip(format!("\u{feff}{CLEAN}").as_bytes()),
        [gzip(head), gzip(tail)].concat(),
        CLEAN.replace(',', &format!("{0},{0}", " ".repeat(100_000))).into(),
    ];
    for file in files {
        assert_eq!(solved(&file[..]), (vec![0, 0], 13));
    }
}

#[test]
fn what_is_optional_may_be_left_out() {
    assert_eq!(solved(CLEAN.replace(r#","usage_limit":10"#, "").as_bytes()), (vec![0, 1], 3));
    assert_eq!(solved(CLEAN.replace(":10", ":null").as_bytes()), (vec![0, 1], 3));
    assert_eq!(solved(CLEAN.replace(":10", ":18446744073709551615").as_bytes()), (vec![0, 1], 3));
    assert_eq!(solved(r#"{"problem":{"nodes":{"costs":[[4,3]]}}}"#.as_bytes()), (vec![1], 3));
    let unlimited = CLEAN.replace(r#","usage_limit":10"#, "").replace("[8,1]", "[9e18,1]").replace("2,5,1", "2,9e18,1");
    assert_eq!(solved(unlimited.as_bytes()), (vec![0, 1], 3));
    let empty = r#"{"problem":{"nodes":{"costs":[],"usages":[],"intervals":[]},"edges":{"nodes":[],"costs":[]},"usage_limit":0}}"#;
    assert_eq!(solved(empty.as_bytes()), (vec![], 0));
}

#[test]
fn a_number_is_not_rounded_and_a_misplaced_limit_is_not_ignored() {
    let large = Instance::read(r#"{"problem":{"nodes":{"costs":[[9007199254740993.0]]}}}"#.as_bytes()).unwrap();
    assert_eq!(large.cost(&[0]), (1 << 53) + 1);
    let misplaced = CLEAN.replace(r#","usage_limit":10}}"#, r#"},"usage_limit":10}"#);
    assert!(Instance::read(misplaced.as_bytes()).err().unwrap().to_string().contains("belongs inside"));
}

#[test]
fn a_long_matrix_is_read_exactly() {
    for distinct in [100, 90_000] {
        let cells: Vec<u64> = (0..90_000).map(|cell| 5 + (cell + 77) % distinct).collect();
        let nodes = vec![vec![0; 300]; 2];
        let file = format!(
            r#"{{"problem":{{"nodes":{{"costs":{nodes:?}}},"edges":{{"nodes":[[1,0]],"costs":[{cells:?}]}}}}}}"#
        );
        let instance = Instance::read(file.as_bytes()).unwrap();
        (0..90_000).for_each(|cell| assert_eq!(instance.cost(&[cell % 300, cell / 300]), cells[cell].into()));
    }
}

#[test]
fn a_fault_is_named_with_its_place() {
    let faults = [
        (
            "[5,0,0,0,4,0]",
            "[5,0,0,0,4]",
            "problem.edges.costs[0]: the length is 5 but nodes 0 and 1 have 2 by 3 strategies",
        ),
        ("[[0,1]]", "[[0,2]]", "problem.edges.nodes[0]: there is no node 2: the problem has 2, numbered from 0"),
        ("[[0,1]]", "[[0,-1]]", "problem.edges.nodes[0][1]: -1 is negative"),
        ("[[0,1]]", "[[0,1,1]]", "problem.edges.nodes[0]: expected 2 numbers but found 3"),
        ("[[0,1]]", "[]", r#"problem.edges: "costs" has length 1 but "nodes" has length 0"#),
        ("[2,5,1]", "[2,5]", "problem.nodes.usages[1]: the length is 2 but the node's costs have length 3"),
        ("[[0,2],[1,3]]", "[[0,2]]", r#"problem.nodes: "intervals" has length 1 but "costs" has length 2"#),
        ("[1,9]", "[]", "problem.nodes.costs[0]: the node has no strategy"),
        ("[1,9]", "[1,9,]", "problem.nodes.costs[0][2]: a number is missing"),
        ("[1,9]", "[1,9.5]", "problem.nodes.costs[0][1]: `9.5` is not a whole number"),
        ("[1,9]", "[1,Infinity]", "problem.nodes.costs[0][1]: `Infinity` is not a whole number"),
        ("[1,9]", "[1,1e30]", "problem.nodes.costs[0][1]: 1e30 is too large"),
        ("[1,9]", "1", "problem.nodes.costs[0]: expected `[` but found `1`"),
        (r#""usages":[[8,1],[2,5,1]],"#, "", r#"problem.nodes: the key "usages" is missing, which usage_limit needs"#),
        ("usage_limit", "usage_limt", "problem.usage_limt: a problem has no such key"),
        ("[1,3]]", "[1,3],]", "problem.nodes.intervals: a comma stands before the closing `]`"),
        ("10}}", "10,}}", "problem: a comma stands before the closing `}`"),
        ("10}}", "10},}", r#"outside "problem": a comma stands before the closing `}`"#),
        (r#""edges""#, "edges", r#"problem: expected `"` but found `e`"#),
        (":10", r#":10,"usage_limit":11"#, r#"problem: the key "usage_limit" stands twice"#),
        (CLEAN, "{}", r#"the key "problem" is missing"#),
        ("10}}", "10}}{}", "more text follows the problem"),
        (CLEAN, "", "the file is empty"),
    ];
    for (good, bad, message) in faults {
        assert_eq!(Instance::read(CLEAN.replace(good, bad).as_bytes()).unwrap_err().to_string(), message);
    }
}

#[test]
fn a_file_cut_short_is_refused() {
    for file in [CLEAN.into(), gzip(CLEAN.as_bytes())] {
        (0..file.len()).for_each(|length| assert!(Instance::read(&file[..length]).is_err(), "{length} bytes"));
    }
}

#[test]
fn a_file_that_expands_without_end_is_refused_early() {
    let mut zeros = GzEncoder::new(Vec::new(), Compression::default());
    zeros.write_all(&[b'0'; 1 << 20]).unwrap();
    let file = [gzip(br#"{"problem":{"usage_limit":"#), zeros.finish().unwrap().repeat(1000)].concat();
    assert!(Instance::read(&file[..]).unwrap_err().to_string().contains("expands more than 400 times"));
}

#[test]
fn a_limit_that_nothing_meets_is_named() {
    let refusal = Instance::read(CLEAN.replace(":10", ":1").as_bytes()).unwrap().solve(Watch::default()).unwrap_err();
    assert_eq!(refusal.to_string(), "nothing fits: the least usage at time 1 is 2, and the limit is 1");
}

#[test]
fn a_written_problem_has_the_same_totals() {
    let choice = |row, cost, bytes| Choice { row, cost, bytes, scratch: 0 };
    let mut problem = Problem::default();
    let shared_rows = problem.add_domain(2, vec![choice(1, 1, 30), choice(0, 2, 20), choice(1, 4, 10)]);
    let plain = problem.add_domain(3, vec![choice(2, 8, 1), choice(0, 16, 2)]);
    let [a, b] = [plain, shared_rows].map(|domain| problem.add_variable(domain));
    let table = problem.add_table(2, 3, vec![100, 200, 300, 400, 500, 600]);
    problem.connect(b, a, table);
    let mut file = Vec::new();
    problem.write(25, &mut file).unwrap();
    let instance = Instance::read(&file[..]).unwrap();
    assert_eq!(instance.limit(), Some(25));
    for choices in itertools::iproduct!(0..2, 0..3).map(<[_; 2]>::from) {
        let totals = problem.evaluate(&choices);
        assert_eq!((instance.cost(&choices), instance.peak(&choices).usage), (totals.cost.into(), totals.bytes.into()));
    }
}

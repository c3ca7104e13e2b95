//! Pins, output strategies and the bytes objective.

use shardwise::{Objective, Pin, Precision};
use shardwise_graph::ops::{Gather, MatMul};
use shardwise_graph::{DType, Graph, Source, TensorType};

use crate::*;

/// `x @ w0 @ w1`, whose operators are `first` and `second`.
fn two_layers(batch: u64, width: u64) -> Model {
    let mut graph = Graph::default();
    let mut x =
        graph.add_tensor("x", TensorType::new(DType::F32, [batch, width]), Source::Input { size_names: vec![None; 2] });
    for (index, name) in ["first", "second"].into_iter().enumerate() {
        let weight = graph.add_tensor(
            format!("w{index}"),
            TensorType::new(DType::F32, [width, width]),
            Source::Parameter { trainable: true },
        );
        x = graph
            .add_operator(name, "", MatMul { transpose_a: false, transpose_b: false }.into(), &[x, weight])
            .unwrap()[0];
    }
    graph.outputs = vec![x];
    Model::new("two layers", graph)
}

fn strategy(plan: &Plan, name: &str) -> String {
    plan.operators.iter().find(|operator| operator.name == name).unwrap().strategy.to_string()
}

#[test]
fn a_pin_holds_on_whatever_mesh_it_needs() {
    let model = two_layers(64, 128);
    for (devices, pin) in [
        (8, "[[2, 4], [4, 1]]"),
        (8, "[[2, 1], [1, 1]]"),
        (6, "[[1, 3], [3, 2]]"),
        (16, "[[2, 2], [2, 2]]"),
        (8, "[[1, 1], [1, 1]]"),
    ] {
        assert_eq!(
            strategy(&plan(&model, &format!("h100:{devices}"), &pinned(&[&format!("first={pin}")])), "first"),
            pin
        );
    }
}

#[test]
fn a_later_pin_overrules_an_earlier_one() {
    let plan = plan(&two_layers(64, 128), "h100:4", &pinned(&["*=((4,1),(1,1))", "second=[[1,1],[1,4]]"]));
    assert_eq!([strategy(&plan, "first"), strategy(&plan, "second")], ["[[4, 1], [1, 1]]", "[[1, 1], [1, 4]]"]);
}

#[test]
fn an_output_strategy_picks_how_a_sum_is_finished() {
    for (output, kind) in [("[[1,1]]", "all_reduce"), ("[[4,1]]", "reduce_scatter")] {
        let options = Options { job: inference().job, ..pinned(&[&format!("second=[[1,4],[4,1]]->{output}")]) };
        let plan = plan(&two_layers(64, 128), "h100:4", &options);
        let hops: Vec<_> =
            plan.routes.iter().filter(|hop| hop.tensor == "second:0").map(|hop| hop.kind.as_str()).collect();
        assert_eq!(hops, [kind]);
    }
}

#[test]
fn modules_and_parameters_are_pinned_by_their_own_names() {
    let model = with_loss("testdata/models/tiny/llama.onnx", 4, 16);
    let plan = plan(&model, "cpu:4", &pinned(&["*.up_proj=[[1,1,1],[1,4]]", "lm_head.weight=[[2,2]]"]));
    let ups: Vec<_> = plan.operators.iter().filter(|operator| operator.scope.ends_with("up_proj")).collect();
    assert_eq!(ups.iter().map(|up| up.strategy.to_string()).collect::<Vec<_>>(), ["[[1, 1, 1], [1, 4]]"; 2]);
    let head = &plan.parameters.iter().find(|own| own.name == "lm_head.weight").unwrap().state;
    assert!(["[64@0, 256@1]", "[64@1, 256@0]"].contains(&head.as_str()), "{head}");
}

#[test]
fn a_pin_that_cannot_hold_is_refused_with_the_reason() {
    let model = two_layers(64, 128);
    for (pin, words) in [
        ("frist=[[1,1],[1,1]]", ["matches no", "first"]),
        ("first=[[1,2],[4,1]]", ["first", "cut alike"]),
        ("first=[[16,1],[1,1]]", ["first", "8 devices"]),
        ("first=[[8,1]]", ["first", "2 input"]),
        ("w0=[[8]]", ["w0", "[128, 128]"]),
        ("w0=[[3,1]]", ["w0", "8 devices"]),
    ] {
        let message = try_plan(&model, "h100:8", &pinned(&[pin])).unwrap_err().to_string();
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
    }
    let one_by_one = Options { microbatches: 64.try_into().ok(), ..pinned(&["first=[[8,1],[1,1]]"]) };
    assert!(try_plan(&model, "h100:8", &one_by_one).unwrap_err().to_string().contains("a microbatch has one sample"));
    let on_one_axis = Options { mesh: "8".parse().ok(), ..pinned(&["first=[[2,4],[4,1]]"]) };
    assert!(try_plan(&model, "h100:8", &on_one_axis).unwrap_err().to_string().contains("the mesh 8"));
}

#[test]
fn a_table_pinned_whole_that_does_not_fit_is_named_with_its_pin() {
    let mut graph = Graph::default();
    let table =
        graph.add_tensor("table", TensorType::new(DType::F32, [1 << 22, 128]), Source::Parameter { trainable: false });
    let ids = graph.add_tensor("ids", TensorType::new(DType::I64, [16]), Source::Input { size_names: vec![None] });
    graph.outputs =
        graph.add_operator("lookup", "", Gather { dimension: 0, batch_dimensions: 0 }.into(), &[table, ids]).unwrap();
    let model = Model::new("table", graph);
    let free = Options {
        job: Job { precision: Precision::Fp32, ..inference().job },
        memory_bytes: Some(1 << 30),
        ..Options::default()
    };
    plan(&model, "h100:4", &free);
    let shortfall = shortfall(&model, "h100:4", &Options { pins: pinned(&["table=[[1,1]]"]).pins, ..free });
    assert_eq!(shortfall.largest[0], ("table".to_owned(), 2 << 30));
    assert_eq!(shortfall.pins[0].glob, "table");
}

#[test]
fn of_two_equal_weights_one_pinned_whole_leaves_five_eighths() {
    let (model, both) = (two_layers(1, 4096), 2 * 2 * 4096 * 4096);
    // The one row of activations takes a little too.
    let limited = |share: f64| Options {
        job: inference().job,
        memory_bytes: Some((both as f64 * share) as u64 + (64 << 10)),
        ..pinned(&["w0=[[1,1]]"])
    };
    assert_eq!(plan(&model, "h100:4", &limited(0.625)).predicted.memory.parameter_bytes, both / 8 * 5);
    assert_eq!(shortfall(&model, "h100:4", &limited(0.5)).pins[0].glob, "w0");
}

#[test]
fn a_pin_file_reads_the_same_however_it_was_saved() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let read = |text: &str| std::fs::write(&path, text).map(|()| Pin::read_all(&path)).unwrap();
    let saved =
        read("\u{feff}# Megatron\r\n\r\n  'first' = ((1, 1), (1, 4))\t# columns\r\nsecond=[[1,4],[4,1]] -> [[1,1]]");
    assert_eq!(saved.unwrap(), pinned(&["first=[[1,1],[1,4]]", "second=[[1,4],[4,1]]->[[1,1]]"]).pins);
    assert_eq!(read("# Megatron\rfirst=[[1,1],[1,4]]\r").unwrap(), pinned(&["first=[[1,1],[1,4]]"]).pins);
    assert!(read("first=[[1,1],[1,4]]\nsecond [[1,4]]").unwrap_err().to_string().contains("line 2"));
    assert!(read("").unwrap_err().to_string().ends_with("it is empty"));
    assert_eq!(read("# None yet").unwrap(), []);
}

#[test]
fn the_bytes_objective_is_mindspores_sum_on_any_hardware() {
    let job = Job { precision: Precision::Fp32, ..Job::default() };
    let options = Options { job, objective: Objective::Bytes, ..Options::default() };
    for cluster in ["h100:8", "cpu:8"] {
        let plan = plan(&two_layers(4096, 64), cluster, &options);
        assert_eq!(strategy(&plan, "second"), "[[8, 1], [1, 1]]");
        let (rows, weight) = (4.0 * 512.0 * 64.0, 4.0 * 64.0 * 64.0);
        assert_near(plan.search.objective, 2.0 * (rows + weight + 50.0 * 0.001 * weight), 1e-5);
    }
}

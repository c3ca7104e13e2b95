//! Bad input gets a message, and never a panic.

use std::fs;

use rand::{Rng, SeedableRng, rngs::SmallRng};
use shardwise_import::{Options, load};

use crate::{TEXT, assert_refused, json, load_bytes, path, sized, sized_by};

#[test]
fn files_that_are_no_models() {
    let (options, model) = (sized(&TEXT), fs::read(path("tiny/llama.onnx")).unwrap());
    assert_refused(load(&path("absent.onnx"), &options), "absent.onnx: there is no such file");
    assert_refused(load(&path("tiny"), &options), "this is a folder");
    for (name, contents, message) in [
        ("a.onnx", &b""[..], "empty"),
        ("a.onnx", b"<html>Not found</html>", "not an ONNX model"),
        ("a.onnx", &model[..model.len() / 2], "truncated"),
        ("a.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (
            "a.safetensors",
            &model,
            "(.onnx), an exported PyTorch program (.pt2), a MindIR file (.mindir) or a decoder description (.toml)",
        ),
    ] {
        assert_refused(load_bytes(name, contents, &options), message);
    }
}

#[test]
fn sizes_that_are_missing_or_wrong() {
    let cases = [
        ("tiny/llama.onnx", &TEXT[..0], "add --dim batch=N --dim seq=N"),
        ("tiny/llama.onnx", &[("batch", 2), ("sqe", 5)], "did you mean `seq`?"),
        ("tiny/resnet.onnx", &TEXT, "drop --dim seq=5"),
        ("tiny/llama.onnx", &[("batch", 0), ("seq", 5)], "`batch` is 0"),
        ("tiny/llama.onnx", &[("batch", u64::MAX), ("seq", 5)], "too large"),
        ("tiny/gpt2.onnx", &[("batch", 2), ("seq", 129)], "`transformer.wpe.weight`, which has only 128"),
        ("variants/gpt2-legacy.onnx", &[("batch", 2), ("seq", 5000)], "which has only 128"),
        ("tiny/bert.onnx", &[("batch", 2), ("seq", 131)], "only 130 positions, so lower `seq`"),
    ];
    for (name, dims, message) in cases {
        assert_refused(load(&path(name), &sized(dims)), message);
    }
}

#[test]
fn graphs_that_cannot_run() {
    for (name, message) in [
        ("bad-cycle", "cycle"),
        ("bad-dangling", "nothing provides `nowhere`"),
        ("bad-shapes", "node `fc` (MatMul): the inner sizes differ"),
        ("bad-undeclared", "node `mystery` (Mystery): it has no rule"),
    ] {
        assert_refused(load(&path(&format!("cases/{name}.onnx")), &sized(&TEXT[..1])), message);
    }
}

/// The one weight of this model is in the file `../weights`, whose name is then changed in place.
#[test]
fn external_data_is_optional_and_stays_in_the_models_folder() {
    let model = fs::read(path("cases/bad-external.onnx")).unwrap();
    let options = Options { weights: true, ..sized(&TEXT[..1]) };
    assert_refused(load_bytes("a.onnx", &model, &options), "outside the model's folder");

    let (folder, mut model) = (tempfile::tempdir().unwrap(), model);
    let location = model.windows(10).position(|text| text == b"../weights").unwrap();
    model[location..][..3].copy_from_slice(b"my-");
    fs::write(folder.path().join("a.onnx"), model).unwrap();
    let load = || load(&folder.path().join("a.onnx"), &options);
    let loaded = || load().unwrap().tensors.iter().filter(|tensor| tensor.values.is_some()).count();
    assert_eq!(loaded(), 0);
    fs::write(folder.path().join("my-weights"), [0; 16]).unwrap();
    assert_eq!(loaded(), 1);
    fs::write(folder.path().join("my-weights"), [0; 15]).unwrap();
    assert_refused(load(), "`my-weights` ends before `fc.weight`");

    #[cfg(unix)]
    {
        fs::remove_file(folder.path().join("my-weights")).unwrap();
        std::os::unix::fs::symlink(path("manifest.json"), folder.path().join("my-weights")).unwrap();
        assert_refused(load(), "outside the model's folder");
    }
    let mut model = fs::read(folder.path().join("a.onnx")).unwrap();
    model[location..][..3].copy_from_slice(b"/a/");
    assert_refused(load_bytes("a.onnx", &model, &options), "outside the model's folder");
}

#[test]
fn damaged_files_never_panic() {
    let (mut random, mut refused) = (SmallRng::seed_from_u64(0), 0);
    for (name, case) in json("expected.json") {
        let (model, options) = (fs::read(path(&name)).unwrap(), sized_by(&case["dims"]));
        // Small files are nearly all structure, where large ones are weights and metadata.
        for _ in 0..if model.len() < 10_000 { 300 } else { 10 } {
            let (mut damaged, at) = (model.clone(), random.random_range(0..model.len()));
            match random.random_range(0..10) {
                0 => damaged.truncate(at),
                _ => damaged[at] ^= 1 << random.random_range(0..8),
            }
            let result = load_bytes("damaged.onnx", damaged, &options);
            refused += usize::from(result.map(|graph| graph.forward_flops()).is_err());
        }
    }
    assert!(refused > 1000);
}

//! A full disk, a closed pipe, Ctrl-C and a file without end. Each ends the command cleanly, and earlier files stay.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

use crate::ROOT;

const PLAN: &str = "plan $ROOT/testdata/models/tiny/dlrm.onnx --dim batch=8 --cluster h100:2 --table-optimizer fused";
const EARLIER: &str = "an earlier result";

/// A folder whose file `out` is about to be replaced.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("out"), EARLIER).unwrap();
        Self(folder)
    }

    fn command(&self, limits: &str, words: &str) -> Command {
        // A background job, as the tests may be, ignores Ctrl-C and hands that down.
        let mut shell = Command::new("env");
        shell.args([
            "--default-signal=INT",
            "sh",
            "-c",
            &format!("{limits}\nexec \"$0\" {words}"),
            env!("CARGO_BIN_EXE_shardwise"),
        ]);
        shell.env("ROOT", ROOT).current_dir(&self.0).stdout(Stdio::piped()).stderr(Stdio::piped());
        shell
    }

    fn run(&self, limits: &str, words: &str) -> Output {
        self.command(limits, words).output().unwrap()
    }

    #[track_caller]
    fn assert_untouched(&self, files: usize) {
        assert_eq!(fs::read_to_string(self.0.path().join("out")).unwrap(), EARLIER);
        assert_eq!(fs::read_dir(&self.0).unwrap().count(), files);
    }
}

#[track_caller]
fn assert_refused(output: &Output, cause: &str) {
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && error.contains(cause), "{}: {error}", output.status);
}

#[test]
fn a_write_that_fails_leaves_the_earlier_file() {
    let folder = Folder::new();
    fs::write(folder.0.path().join("run.log"), crate::calibrate::LOG).unwrap();
    assert!(folder.run("", &format!("{PLAN} -o plan.json")).status.success());
    for (words, is_still_printed) in [
        (&*format!("{PLAN} -o"), true),
        (&format!("{PLAN} --emit-problem"), false),
        ("verify $ROOT/testdata/models/cases/control.onnx --dim batch=2 --cluster cpu:2 --save", false),
        ("report plan.json -o", false),
        ("export plan.json --to torchrec -o", false),
        ("calibrate run.log --preset h100 --node-size 8 -o", true),
    ] {
        let output = folder.run("ulimit -f 0", &format!("{words} out"));
        assert_refused(&output, "cannot write out: File too large");
        assert!(!is_still_printed || !output.stdout.is_empty(), "{words}");
        folder.assert_untouched(3);
        assert_refused(&folder.run("", &format!("{words} /dev/full")), "No space left");
    }
    assert_refused(&folder.run("", &format!("{PLAN} >/dev/full")), "cannot write standard output");
}

#[test]
fn a_closed_pipe_is_no_error_and_the_plan_is_still_saved() {
    let (folder, (_, closed)) =
        (Folder::new(), std::io::pipe().map(|(reader, writer)| (drop(reader), writer)).unwrap());
    let mut command = folder.command("", &format!("{PLAN} --json -o out"));
    assert!(command.stdout(closed.try_clone().unwrap()).stderr(closed).status().unwrap().success());
    shardwise::Plan::load(folder.0.path().join("out")).unwrap();
}

#[test]
fn ctrl_c_in_a_search_leaves_the_earlier_file() {
    let (folder, job) = (Folder::new(), "--cluster h100:720720 --dim batch=720720 --dim seq=64 --threads 1");
    let mut child = folder.command("", &format!("plan $ROOT/examples/decoder-405b.toml {job} -o out")).spawn().unwrap();
    // Only a search has a second thread.
    while fs::read_dir(format!("/proc/{}/task", child.id())).unwrap().count() < 2 {
        assert_eq!(child.try_wait().unwrap(), None);
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    assert!(folder.run(&format!("kill -INT {}", child.id()), "--version").status.success());
    assert_eq!(child.wait().unwrap().signal(), Some(2));
    folder.assert_untouched(1);
}

#[test]
fn a_file_without_end_is_refused() {
    for option in ["--pins", "--rules", "--tables"] {
        assert_refused(&Folder::new().run("", &format!("{PLAN} {option} /dev/zero")), "the limit of 64 MiB");
    }
}

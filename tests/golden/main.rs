//! Snapshots of the StableHLO that moeway lowers to under the pinned JAX.
//!
//! Each test takes the programs of one module of `cases/`. `make golden` rewrites the snapshots.

use std::path::Path;
use std::process::Command;

/// What `lower.py` prints before the name of each program.
const HEADING: &str = "// case: ";

fn check(topic: &str) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let python = std::env::var_os("MOEWAY_TEST_PYTHON");
    let python = python.map_or(root.join(".venv/bin/python"), Into::into);
    let output = Command::new(&python)
        .arg(root.join("tests/golden/lower.py"))
        .arg(topic)
        .output()
        .unwrap_or_else(|error| panic!("cannot run {python:?} ({error}); use `make test-rust`"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");

    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.starts_with(HEADING), "{topic} has no case: {text}");
    for case in text.split(HEADING).skip(1) {
        let (name, program) = case.split_once('\n').unwrap();
        insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(format!("{topic}_{name}"), program);
        });
    }
}

#[test]
fn the_verbs_lower_as_recorded_for_the_cpu() {
    check("cpu");
}

#[test]
fn the_verbs_lower_as_recorded_for_amd_gpus() {
    check("rocm");
}

#[test]
fn the_drop_in_lowers_as_recorded() {
    check("mori");
}

#[test]
fn shmem_lowers_as_recorded() {
    check("shmem");
}

#[test]
fn the_xla_back_end_lowers_to_the_recorded_collectives() {
    check("xla");
}

//! Launches are told apart even if XLA gives them one run id.

use moeway::ffi::sys::XLA_FFI_ExecutionStage_INITIALIZE;
use moeway::ffi::{Call, Launches, Memory};
use moeway::{Result, ensure, target};
use parking_lot::Mutex;

use crate::fake_xla::{RUN_ID, Site};

fn succeed_if_first(call: Call<'_>) -> Result<()> {
    static LAUNCHES: Mutex<Option<Launches>> = Mutex::new(None);
    let is_first = (LAUNCHES.lock().get_or_insert_default()).begins(call.launch()?);
    ensure!(is_first, "a later call");
    Ok(())
}

fn is_first(site: &Site, run_id: i64) -> bool {
    RUN_ID.set(Some(run_id));
    site.execute(&[], &[], &[]).wait().is_ok()
}

#[test]
fn on_the_cpu_a_program_that_is_compiled_later_starts_a_launch() {
    let compile = || [(); 2].map(|()| Site::new(target!("", Memory::Host, "", succeed_if_first)));
    let [route, combine] = compile();
    assert!(is_first(&route, 7) && !is_first(&combine, 7) && !is_first(&route, 7));
    let [new_route, new_combine] = compile();
    assert!(is_first(&new_route, 7) && !is_first(&new_combine, 7));
    // Launches may overlap.
    assert!(is_first(&route, 8) && !is_first(&new_route, 7) && !is_first(&combine, 8));
}

#[test]
fn on_a_gpu_the_initialize_stage_starts_a_launch() {
    let program = [(); 2].map(|()| Site::new(target!("", Memory::Device, "", succeed_if_first)));
    for _ in 0..3 {
        for site in &program {
            site.stage(XLA_FFI_ExecutionStage_INITIALIZE).unwrap();
        }
        assert!(is_first(&program[0], 9) && !is_first(&program[1], 9) && !is_first(&program[0], 9));
    }
}

//! The self-check passes the kernels as they are, and fails each one that leaves work undone.

use moeway::gpu::self_check::{self, Depth};

use crate::cluster::*;

fn check(num_pes: usize) -> moeway::Result<Vec<usize>> {
    let cluster = Cluster::new(num_pes, 1 << 20);
    let pes = Vec::from_iter(cluster.gpus.iter().map(|gpu| gpu.pe.clone()));
    self_check::run(&pes, Depth::Short)
}

#[test]
fn worlds_of_any_size_pass() {
    for num_pes in [1, 5] {
        let num_trials = check(num_pes).unwrap();
        assert!(num_trials.len() == num_pes && num_trials.iter().all(|&count| count > 100));
    }
}

/// A test for each kernel: when the emulator spoils it, the self-check names the call that ran it.
macro_rules! faulty {
    ($($kernel:ident: $finding:literal,)*) => {$(
        #[test]
        fn $kernel() {
            // SAFETY: the test is alone in its process, and has started no thread.
            unsafe { std::env::set_var("MOEWAY_EMULATOR_FAULTY", stringify!($kernel)) };
            let message = check(2).unwrap_err().to_string();
            assert!(message.contains(concat!("self-check: ", $finding)), "{message}");
        }
    )*};
}

faulty! {
    moeway_route: "moeway.route",
    moeway_dispatch: "moeway.dispatch",
    moeway_dispatch_numbers: "moeway.dispatch",
    moeway_dispatch_products: "moeway.dispatch",
    moeway_dispatch_fp8: "moeway.dispatch",
    moeway_products_mxfp4: "moeway.dispatch",
    moeway_dot: "moeway's weight gradient",
    moeway_combine: "moeway.combine",
    moeway_combine_fp8: "moeway.combine",
    moeway_combine_fp4: "moeway.combine",
    moeway_combine_mxfp8: "moeway.combine",
    moeway_combine_mxfp4: "moeway.combine",
    moeway_twice: "moeway.combine",
    moeway_twice_fp8: "moeway.combine",
    moeway_twice_fp4: "moeway.combine",
    moeway_twice_mxfp8: "moeway.combine",
    moeway_twice_mxfp4: "moeway.combine",
    moeway_combine_blocks8: "moeway.combine",
    moeway_combine_blocks4: "moeway.combine",
    moeway_positions: "the drop-in's source positions",
    moeway_copy: "a copy",
    moeway_shmem: "shmem.put",
}

//! The kernels of `moeway.mori`. tests/multi_gpu runs them under JAX; here the sanitizers can watch.

use fastrand::Rng;
use moeway::core::codec::Quant;
use moeway::core::config::{Config, Layout};
use moeway::core::tensor::{DType, Float};
use moeway::core::verb::{Terms, Verb};
use moeway::cpu::reference;

use crate::cluster::*;

#[test]
fn moris_quantisation_has_the_bits_of_the_cpu() {
    let (mut cluster, mut rng) = (Cluster::new(2, 1 << 20), Rng::with_seed(1));
    // At the last width, a call takes several rounds.
    for (float, width, capacity) in [
        (Float::F64, 3, 4),
        (Float::F16, 113, 4),
        (Float::F32, 896, 4),
        (Float::Bf16, 4099, 500),
    ] {
        let config = Config {
            layout: Layout::Rank,
            ..config(2, 2, capacity)
        };
        let routing = on_cpu(Verb::Route, config, &random_ids(&mut rng, &config, 2, 4));
        let rows = [(); 2].map(|()| {
            let used = Array::random(&mut rng, DType::Float(float), &[4, width]);
            let mut rows = Array::zeros(used.shape.with_rows(capacity));
            rows.bytes_mut()[..used.bytes().len()].copy_from_slice(used.bytes());
            // Any bits: values that saturate, subnormals, infinities and NaNs.
            rng.fill(&mut rows.bytes_mut()[..width]);
            rows
        });
        for quant in &Quant::ALL[1..] {
            cluster.quant = *quant;
            let operands = routed(&routing, |rank| vec![rows[rank].clone()]);
            let terms = Terms {
                quant: *quant,
                ..Terms::new(Verb::Combine, config)
            };
            assert_same(
                &cluster.run(Verb::Combine, config, &operands),
                &reference::call(terms, &operands).unwrap(),
                &format!("{quant:?} of {width}"),
            );
        }
    }
}

//! How the missing experts are divided between the CPU and the bus, so that both end together.

use super::cache::CachedLayer;
use super::experts::{CODE_ARRAYS, HostExperts};
use crate::cpu::{self, Crew};
use candle_core::Result;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::CudaStream;
use half::bf16;
use std::sync::Arc;
use std::time::Instant;

const ROUNDS: usize = 5;

/// For the layers of one pool, whose experts are alike.
pub(super) struct Balance {
    pub pool: usize,
    host: Arc<HostExperts>,
    bus_seconds: f32,
}

impl Balance {
    /// Times the bus, with a layer that can miss and whose staging buffer is free.
    pub fn new(pool: usize, layer: &CachedLayer, stream: &CudaStream) -> Result<Self> {
        let CachedLayer { host, slots, staging, .. } = layer;
        stream.synchronize().w()?;
        let bus_seconds = median_seconds(host, |experts| {
            for expert in experts {
                // SAFETY: a layer that can miss has a staging slot, and the copy is awaited below.
                unsafe { host.upload(stream, slots, 0..CODE_ARRAYS, (expert, staging[0])) }?;
            }
            stream.synchronize().w()
        })?;
        Ok(Self { pool, host: host.clone(), bus_seconds })
    }

    /// Times the CPU, and gives its rate over the sum of that and the bus's.
    pub fn cpu_share(&self, crew: &mut Crew) -> Result<f32> {
        let (host, token) = (&self.host, vec![bf16::ONE; self.host.hidden()]);
        let mut outs = [token.clone(), token.clone()];
        let cpu_seconds = median_seconds(host, |experts| {
            let jobs = experts.into_iter().zip(&mut outs);
            let jobs = jobs.flat_map(|(expert, out)| host.cpu_job(expert, (&token, 1.), out));
            cpu::run_experts(crew, &mut jobs.collect::<Vec<_>>());
            Ok(())
        })?;
        Ok(self.bus_seconds / (self.bus_seconds + cpu_seconds))
    }
}

/// Experts miss a few at a time. Each round has other ones, which no cache of the CPU holds.
fn median_seconds(
    host: &HostExperts,
    mut run: impl FnMut([usize; 2]) -> Result<()>,
) -> Result<f32> {
    let mut seconds = [0.; ROUNDS];
    for (round, seconds) in seconds.iter_mut().enumerate() {
        let start = Instant::now();
        run([2 * round, 2 * round + 1].map(|expert| expert % host.routed))?;
        *seconds = start.elapsed().as_secs_f32();
    }
    seconds.sort_by(f32::total_cmp);
    Ok(seconds[ROUNDS / 2])
}

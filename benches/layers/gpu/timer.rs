//! The time of one call, on the device and on the host.

use anyhow::Result;
use candle_core::{Device, Tensor};
use std::time::Instant;

const WARM_UPS: usize = 3;
const REPLAYS: usize = 9;

type Call<'a> = &'a dyn Fn(usize) -> candle_core::Result<Tensor>;

/// The first GPU if there is one, and otherwise the CPU.
pub fn device() -> Result<Device> {
    #[cfg(feature = "cuda")]
    match Device::new_cuda(0) {
        Ok(device) => return Ok(device),
        Err(error) => eprintln!("no GPU, so the CPU runs: {error}"),
    }
    Ok(Device::Cpu)
}

pub fn device_name(device: &Device) -> Result<String> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => Ok(device.cuda_stream().context().name()?),
        _ => Ok("none".into()),
    }
}

/// How long an eager call keeps the host busy. The first round sets up whatever is made once.
pub fn host_micros(device: &Device, round: usize, call: Call) -> Result<f64> {
    let mut times = Vec::new();
    for index in (0..round).chain(0..round.min(32)) {
        let start = Instant::now();
        call(index)?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    device.synchronize()?;
    Ok(median(times.split_off(round)))
}

/// On a GPU, a round of calls is recorded in a graph, and the figure is its median replay.
pub fn device_micros(device: &Device, round: usize, call: Call) -> Result<f64> {
    let run_round = || (0..round).try_for_each(|index| call(index).map(drop));
    let median_of = |replay: &mut dyn FnMut() -> Result<f64>| {
        let mut times = (0..WARM_UPS + REPLAYS).map(|_| replay()).collect::<Result<Vec<_>>>()?;
        Ok(median(times.split_off(WARM_UPS)) / round as f64)
    };
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(cuda) => {
            use candle_core::cuda::cudarc::driver::sys::CUevent_flags;
            use candle_fp8::ops::Graph;
            let (stream, nothing) = (cuda.cuda_stream(), Tensor::new(&[0f32; 0], device)?);
            let mut graph = Graph::new(device, || run_round().map(|()| nothing.clone()));
            graph.run()?;
            anyhow::ensure!(graph.is_recorded(), "the calls have no graph");
            let timed_event = || stream.context().new_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
            let (start, end) = (timed_event()?, timed_event()?);
            median_of(&mut || {
                start.record(&stream)?;
                graph.run()?;
                end.record(&stream)?;
                end.synchronize()?;
                Ok(f64::from(start.elapsed_ms(&end)?) * 1e3)
            })
        }
        _ => median_of(&mut || {
            let start = Instant::now();
            run_round()?;
            Ok(start.elapsed().as_secs_f64() * 1e6)
        }),
    }
}

pub fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

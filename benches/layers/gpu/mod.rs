//! The GPU's cases: which there are, and how one is checked and timed.

mod cliffs;
mod data;
mod flux;
mod linear;
mod lora;
mod masked;
mod memory;
mod moe;
mod random;
pub mod timer;

use crate::report::Report;
use crate::{Args, variant};
use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use data::Scheme;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const TOKENS: [usize; 4] = [1, 16, 128, 4096];
/// Of the second set of cases, whose shapes fill no whole waves.
const SECOND_TOKENS: [usize; 4] = [4, 48, 256, 1024];
const SWEEP_TOKENS: [usize; 21] =
    [1, 2, 4, 7, 8, 16, 17, 32, 33, 64, 65, 128, 129, 256, 300, 512, 1000, 1024, 2048, 4096, 8192];

/// Weights that are built once, and run at several batches.
trait Workload {
    fn case(&self, batch: Batch) -> Result<Case<'_>>;
}

#[derive(Clone, Copy)]
struct Batch {
    /// For the masked layer, the mean count of rows.
    tokens: usize,
    /// Half of the tokens go to one expert.
    skewed: bool,
}

struct Case<'a> {
    /// Calls in one round. They differ in their weights or their routing, to keep L2 cold.
    round: usize,
    call: Box<dyn Fn(usize) -> candle_core::Result<Tensor> + 'a>,
    /// Some rows of the first call's output, from F32 products by candle.
    expected: Vec<(usize, Vec<f32>)>,
    floor_us: f64,
}

#[derive(Clone, Copy)]
enum Layer {
    Linear { n: usize, k: usize },
    Moe(moe::Model),
    Masked,
}

struct Group {
    name: String,
    layer: Layer,
    scheme: Scheme,
    batches: Vec<Batch>,
}

fn groups(args: &Args) -> Vec<Group> {
    use Scheme::{Fp8Block, Fp8Channel, Mxfp4Auto, Mxfp8, Mxfp8Auto, Nvfp4, Nvfp4Auto, Nvfp4W4a4};
    let linear = |(n, k)| Layer::Linear { n, k };
    let mut groups = Vec::new();
    let mut add = |prefix: &str, layers: &[Layer], schemes: &[Scheme], tokens: &[usize]| {
        for (&layer, &scheme) in layers.iter().flat_map(|l| schemes.iter().map(move |s| (l, s))) {
            let name = format!("{prefix}{}/{}", layer.name(), scheme.name());
            let can_skew = prefix == "sweep/" && matches!(layer, Layer::Moe(_));
            let batches = args.tokens_or(tokens).into_iter().flat_map(|tokens| {
                let skews = can_skew && [16, 128, 1000, 4096].contains(&tokens);
                [Batch { tokens, skewed: false }]
                    .into_iter()
                    .chain(skews.then_some(Batch { tokens, skewed: true }))
            });
            let batches = batches.filter(|batch| args.wants(&batch.name(&name))).collect();
            groups.push(Group { name, layer, scheme, batches });
        }
    };

    let every_format = [Fp8Block, Fp8Channel, Mxfp8, Nvfp4];
    let shapes = [(4096, 7168), (7168, 2048), (28672, 4096)].map(linear);
    add("", &shapes, &every_format, &TOKENS);
    let models = [moe::MIXTRAL, moe::QWEN3, moe::DEEPSEEK_V3].map(Layer::Moe);
    add("", &models, &[Fp8Block, Nvfp4], &TOKENS);
    let second_shapes = [(5120, 2048), (5120, 13824)].map(linear);
    add("", &second_shapes, &[Fp8Block, Fp8Channel, Nvfp4], &SECOND_TOKENS);
    add("", &[moe::QWEN3_NEXT, moe::GLM_AIR].map(Layer::Moe), &[Fp8Block, Nvfp4], &SECOND_TOKENS);
    if args.regex.as_str().contains("random") {
        for (shape, scheme, tokens) in random::cases(args.seed, &every_format) {
            add("random/", &[linear(shape)], &[scheme], &[tokens]);
        }
    }
    if args.regex.as_str().contains("auto") {
        let schemes = [Fp8Block, Mxfp8Auto, Nvfp4Auto, Mxfp4Auto];
        add("auto/", &[shapes, models].concat(), &schemes, &[4096]);
    }
    if args.regex.as_str().contains("masked") {
        add("", &[Layer::Masked], &[Nvfp4, Nvfp4W4a4, Fp8Block], &[8, masked::ROWS]);
    }
    if args.regex.as_str().contains("variants") {
        let models = variant::ALL.map(|variant| Layer::Moe(moe::Model { variant, ..moe::QWEN3 }));
        add("variants/", &models, &[Fp8Block, Nvfp4], &TOKENS);
    }
    if args.regex.as_str().contains("sweep") {
        let shapes = [(4096, 7168), (576, 7168), (2048, 10944)].map(linear);
        add("sweep/", &shapes, &every_format, &SWEEP_TOKENS);
        let models = [moe::MIXTRAL, moe::QWEN3, moe::DEEPSEEK_V3, moe::DEEPSEEK_V2_LITE];
        add("sweep/", &models.map(Layer::Moe), &[Fp8Block, Nvfp4], &SWEEP_TOKENS);
    }
    groups.retain(|group| !group.batches.is_empty());
    groups
}

pub fn run(args: &Args, device: &Device, report: &mut Report) -> Result<()> {
    report.note("gpu", timer::device_name(device)?);
    let mut random_times = Vec::new();
    for group in groups(args) {
        let workload = match group.layer.build(group.scheme, device) {
            Ok(workload) => workload,
            Err(error) => {
                report.record(&group.name, Err(error));
                continue;
            }
        };
        let mut times: BTreeMap<String, Vec<(Batch, f64)>> = BTreeMap::new();
        for &batch in &group.batches {
            let name = batch.name(&group.name);
            let case = match workload.case(batch) {
                Ok(case) => case,
                Err(error) => {
                    report.record(&name, Err(error));
                    continue;
                }
            };
            args.for_each_kernel(|kernel| {
                let figures = case.measure(group.scheme, device);
                if let Ok(figures) = &figures {
                    times.entry(kernel.into()).or_default().push((batch, figures[0].1));
                    let is_random = group.name.starts_with("random/") && kernel.is_empty();
                    random_times.extend(is_random.then_some((figures[0].1, case.floor_us)));
                }
                report.record(&format!("{name}{kernel}"), figures);
            });
        }
        for (kernel, times) in times.iter().filter(|_| group.name.starts_with("sweep/")) {
            println!("{}{kernel}: {}", group.name, cliffs::verdict(times));
        }
    }
    random::summary(&random_times).inspect(|summary| println!("{summary}"));
    if args.regex.as_str().contains("lora") {
        lora::run(args, device, report)?;
    }
    if args.regex.as_str().contains("flux") {
        flux::run(args, device, report)?;
    }
    Ok(())
}

impl Layer {
    fn name(self) -> String {
        match self {
            Self::Linear { n, k } => format!("linear/{n}x{k}"),
            Self::Moe(model) => format!("moe/{}{}", model.name, model.variant.suffix),
            Self::Masked => format!("masked/{}", masked::MODEL.name),
        }
    }

    fn build(self, scheme: Scheme, device: &Device) -> Result<Box<dyn Workload>> {
        Ok(match self {
            Self::Linear { n, k } => Box::new(linear::Linear::new(n, k, scheme, device)?),
            Self::Moe(model) => Box::new(moe::Moe::new(model, scheme, device)?),
            Self::Masked => Box::new(masked::Masked::new(scheme, device)?),
        })
    }
}

impl Batch {
    fn name(self, group: &str) -> String {
        format!("{group}/{}{}", self.tokens, if self.skewed { "/skewed" } else { "" })
    }
}

impl Case<'_> {
    /// The time of a call comes first.
    fn measure(&self, scheme: Scheme, device: &Device) -> Result<Vec<(&'static str, f64)>> {
        let error = self.check(scheme.tolerance())?;
        let start = Instant::now();
        let us = timer::device_micros(device, self.round, &self.call)?;
        let eager_us = timer::host_micros(device, self.round, &self.call)?;
        // A chip at its power limit slows down, and the next case must not inherit that.
        std::thread::sleep(2 * start.elapsed().min(Duration::from_millis(100)));
        Ok(vec![("us", us), ("floor_us", self.floor_us), ("eager_us", eager_us), ("error", error)])
    }

    /// The largest relative L2 error of a sampled row.
    fn check(&self, tolerance: f64) -> Result<f64> {
        let output = (self.call)(0)?;
        let output = output.flatten_to(output.rank() - 2)?;
        let mut worst = 0f64;
        for (row, expected) in &self.expected {
            let actual = data::to_host(&output.get(*row)?)?;
            let (mut wrong, mut whole) = (0., f64::MIN_POSITIVE);
            for (&actual, &expected) in actual.iter().zip(expected) {
                wrong += f64::from(actual - expected).powi(2);
                whole += f64::from(expected).powi(2);
            }
            let error = (wrong / whole).sqrt();
            ensure!(
                error <= tolerance,
                "row {row} is off by {error:.3e}; the bound is {tolerance}"
            );
            worst = worst.max(error);
        }
        Ok(worst)
    }
}

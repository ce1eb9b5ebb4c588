//! Where the weights of gated MLPs and experts are, and a rank's share of their width.

mod width;

use super::Loaded;
use super::layer::shape::WeightShape;
use super::layer::{FoundLayer, Slice, StoredLayer};
use super::tensors::Reader;
use crate::error::about;
use crate::format::Format;
use crate::shard::Shard;
use crate::weight::MlpWeights;
use candle_core::{Result, bail};

/// Gate, up and down. `{}` stands for an expert's index, and a name without it is a stack of all
/// experts. Where gate and up have one name, the gate is its first half.
pub(crate) type ExpertNames = [String; 3];

const MLP_LAYOUTS: [[&str; 3]; 3] = [
    ["gate_proj", "up_proj", "down_proj"],
    ["w1", "w3", "w2"],
    ["gate_up_proj", "gate_up_proj", "down_proj"],
];
const GRANITE_LAYOUT: [&str; 3] = ["input_linear", "input_linear", "output_linear"];

/// The one layout whose gate is stored.
fn detect(
    reader: &Reader<'_>,
    owner: &str,
    layouts: Vec<ExpertNames>,
    index: usize,
) -> Result<ExpertNames> {
    let gate = |[gate, ..]: &ExpertNames| gate.replace("{}", &index.to_string());
    match layouts.iter().filter(|layout| reader.has_layer(&gate(layout))).collect::<Vec<_>>()[..] {
        [layout] => Ok(layout.clone()),
        [first, second, ..] => {
            bail!("both {} and {} are stored; expected one of them", gate(first), gate(second))
        }
        [] => {
            let gates: Vec<String> = layouts.iter().map(gate).collect();
            bail!(
                "{owner}: the checkpoint has no gate projection; expected the weight of one of {}",
                gates.join(", ")
            )
        }
    }
}

/// A gated MLP, or a stack of them.
struct StoredMlp<'a> {
    gate: StoredLayer<'a>,
    /// `None` if it is the second half of `gate`.
    up: Option<StoredLayer<'a>>,
    down: StoredLayer<'a>,
}

impl<'a> StoredMlp<'a> {
    /// `shape` is the gate's own.
    fn open(
        reader: &Reader<'a>,
        [gate, up, down]: &ExpertNames,
        shape: WeightShape,
    ) -> Result<Self> {
        let is_fused = gate == up;
        let mut gate_shape =
            WeightShape { rows: shape.rows.saturating_mul(1 + usize::from(is_fused)), ..shape };
        let mut down_shape = WeightShape { rows: shape.cols, cols: shape.rows, ..shape };
        let (gate, down) = (
            FoundLayer::find(reader, gate, gate_shape)?,
            FoundLayer::find(reader, down, down_shape)?,
        );
        // Llama 4 stores its stacks transposed. `[2I, H]` and `[H, I]` are never both square.
        let both_fit = |is_transposed| {
            [(&gate, gate_shape), (&down, down_shape)].iter().all(|(layer, shape)| {
                WeightShape { is_transposed, ..*shape }.require_fit(&layer.values).is_ok()
            })
        };
        let is_transposed =
            is_fused && shape.matrices.is_some() && !both_fit(false) && both_fit(true);
        (gate_shape.is_transposed, down_shape.is_transposed) = (is_transposed, is_transposed);
        Ok(Self {
            gate: gate.resolve(reader, gate_shape)?,
            up: (!is_fused).then(|| StoredLayer::open(reader, up, shape)).transpose()?,
            down: down.resolve(reader, down_shape)?,
        })
    }

    fn read(&self, matrix: usize, shard: Shard) -> Result<MlpWeights> {
        let WeightShape { rows: hidden, cols: width, .. } = self.down.shape;
        let share = width::share(self.down.format(), width, shard);
        let share = share.map_err(|error| about(&self.down.name, error))?;
        let rows_from = |start| Slice {
            matrix,
            part: start..start + width,
            rows: share.clone(),
            cols: 0..hidden,
        };
        let mlp = MlpWeights {
            gate: Some(self.gate.read(&rows_from(0))?),
            up: match &self.up {
                Some(up) => up.read(&rows_from(0))?,
                None => self.gate.read(&rows_from(width))?,
            },
            down: self.down.read(&Slice {
                matrix,
                part: 0..hidden,
                rows: 0..hidden,
                cols: share.clone(),
            })?,
        };
        match self.square_block() {
            Some(size) => width::with_whole_blocks(mlp, size, &share),
            None => Ok(mlp),
        }
    }

    /// The size of the FP8 blocks, if they divide the width of all three weights at the same places.
    fn square_block(&self) -> Option<usize> {
        let format = self.down.format();
        let Some(Format::Fp8Block { rows, cols }) = format else { return None };
        let up_agrees = match &self.up {
            Some(up) => up.format() == format,
            None => self.down.shape.cols.is_multiple_of(rows),
        };
        (rows == cols && self.gate.format() == format && up_agrees).then_some(rows)
    }
}

fn layouts_under(reader: &Reader<'_>, start: &str) -> [ExpertNames; 3] {
    MLP_LAYOUTS.map(|layout| layout.map(|name| reader.path(&format!("{start}{name}"))))
}

impl Reader<'_> {
    /// Whether there is a gated MLP whose names begin with `start`. For a config without shared
    /// experts transformers saves one of width 0, which counts only if it has a bias to add.
    pub(crate) fn has_mlp(&self, start: &str) -> bool {
        layouts_under(self, start).iter().any(|[gate, _, down]| {
            let adds = || {
                !self.is_empty(&format!("{gate}.weight")) || self.contains(&format!("{down}.bias"))
            };
            self.has_layer(gate) && adds()
        })
    }

    /// A share of the width of the MLP at the reader's prefix, which must hold nothing else.
    pub(crate) fn read_whole_mlp(&self, shape: WeightShape, shard: Shard) -> Result<MlpWeights> {
        let weights = self.read_mlp("", shape, shard)?;
        self.audit(&self.path(""), Loaded::Block)?;
        Ok(weights)
    }

    /// A share of the width of that MLP. `shape` is the gate's.
    pub(crate) fn read_mlp(
        &self,
        start: &str,
        shape: WeightShape,
        shard: Shard,
    ) -> Result<MlpWeights> {
        let names = detect(
            self,
            &self.path(start.trim_end_matches('.')),
            layouts_under(self, start).into(),
            0,
        )?;
        StoredMlp::open(self, &names, shape)?.read(0, shard)
    }

    /// A share of the width of the experts `held`, out of `count`. `shape` is one gate's.
    pub(crate) fn read_experts(
        &self,
        names: Option<&ExpertNames>,
        (held, count): (std::ops::Range<usize>, usize),
        shape: WeightShape,
        shard: Shard,
    ) -> Result<Vec<MlpWeights>> {
        let layouts = match names {
            Some(names) => vec![names.each_ref().map(|name| self.path(name))],
            None => {
                let granite = GRANITE_LAYOUT.map(|name| self.path(name));
                [
                    &layouts_under(self, "experts.{}.")[..],
                    &layouts_under(self, "experts."),
                    &[granite],
                ]
                .concat()
            }
        };
        let names = detect(self, &self.path(""), layouts, held.start)?;
        match names.iter().filter(|name| name.contains("{}")).count() {
            0 => {
                let stack =
                    StoredMlp::open(self, &names, WeightShape { matrices: Some(count), ..shape })?;
                held.map(|expert| stack.read(expert, shard)).collect()
            }
            3 => {
                let names_of = |expert: usize| {
                    names.each_ref().map(|name| name.replace("{}", &expert.to_string()))
                };
                let others = (0..count).filter(|expert| !held.contains(expert));
                others.flat_map(names_of).for_each(|name| self.leave_to_other_ranks(&name));
                held.map(|expert| StoredMlp::open(self, &names_of(expert), shape)?.read(0, shard))
                    .collect()
            }
            _ => bail!("the experts' names are {names:?}; expected `{{}}` in all or in none"),
        }
    }
}

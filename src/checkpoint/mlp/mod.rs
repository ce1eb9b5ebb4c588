//! Where the weights of MLPs and experts are, and a rank's share of their width.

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
/// experts. Where gate and up have one name, that tensor holds both.
pub(crate) type ExpertNames = [String; 3];

const MLP_NAMES: [[&str; 3]; 3] = [
    ["gate_proj", "up_proj", "down_proj"],
    ["w1", "w3", "w2"],
    ["gate_up_proj", "gate_up_proj", "down_proj"],
];
pub(super) const GRANITE_NAMES: [&str; 3] = ["input_linear", "input_linear", "output_linear"];

/// What is known of an MLP, or of each expert, before its tensors are found.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlpLayout {
    pub width: usize,
    pub hidden: usize,
    pub is_gated: bool,
    /// In a tensor that holds gate and up, their rows alternate. Otherwise the gate is first.
    pub is_interleaved: bool,
    /// Whether each projection must have a bias, or must not. `None` takes those that are stored.
    pub has_bias: Option<bool>,
}

impl MlpLayout {
    pub(crate) fn gated(width: usize, hidden: usize) -> Self {
        Self { width, hidden, is_gated: true, is_interleaved: false, has_bias: None }
    }

    /// The one of `candidates` whose first projection is stored for expert `index`.
    fn detect(
        self,
        reader: &Reader<'_>,
        owner: &str,
        mut candidates: Vec<ExpertNames>,
        index: usize,
    ) -> Result<ExpertNames> {
        if !self.is_gated && candidates.len() > 1 {
            candidates.retain(|[gate, up, _]| gate != up);
        }
        let (role, position) = if self.is_gated { ("gate", 0) } else { ("up", 1) };
        let first = |names: &ExpertNames| names[position].replace("{}", &index.to_string());
        match candidates.iter().filter(|names| reader.has_layer(&first(names))).collect::<Vec<_>>()
            [..]
        {
            [names] => Ok(names.clone()),
            [one, other, ..] => {
                bail!("both {} and {} are stored; expected one of them", first(one), first(other))
            }
            [] => bail!(
                "{owner}: the checkpoint has no {role} projection; expected the weight of one of {}",
                candidates.iter().map(first).collect::<Vec<_>>().join(", ")
            ),
        }
    }
}

/// An MLP, or a stack of them.
struct StoredMlp<'a> {
    gate: StoredGate<'a>,
    up: StoredLayer<'a>,
    down: StoredLayer<'a>,
}

enum StoredGate<'a> {
    None,
    Separate(Box<StoredLayer<'a>>),
    /// The first half of the rows of `up`.
    Fused,
}

impl<'a> StoredMlp<'a> {
    fn open(
        reader: &Reader<'a>,
        [gate, up, down]: &ExpertNames,
        layout: MlpLayout,
        matrices: Option<usize>,
    ) -> Result<Self> {
        let shape = |rows, cols| WeightShape { matrices, ..WeightShape::matrix(rows, cols) };
        let (mut up_shape, mut down_shape) =
            (shape(layout.width, layout.hidden), shape(layout.hidden, layout.width));
        let gate = match (layout.is_gated, gate == up) {
            (false, _) => StoredGate::None,
            (true, false) => {
                StoredGate::Separate(StoredLayer::open(reader, gate, up_shape)?.into())
            }
            (true, true) => {
                (up_shape.rows, up_shape.is_interleaved) =
                    (layout.width.saturating_mul(2), layout.is_interleaved);
                StoredGate::Fused
            }
        };
        let (up, down) =
            (FoundLayer::find(reader, up, up_shape)?, FoundLayer::find(reader, down, down_shape)?);
        // Llama 4 and gpt-oss transpose their stacks. `[2I, H]` and `[H, I]` are never both square.
        let both_fit = |is_transposed| {
            [(&up, up_shape), (&down, down_shape)].iter().all(|(layer, shape)| {
                WeightShape { is_transposed, ..*shape }.require_fit(&layer.values).is_ok()
            })
        };
        let is_fused_stack = matches!(gate, StoredGate::Fused) && matrices.is_some();
        let is_transposed = is_fused_stack && !both_fit(false) && both_fit(true);
        (up_shape.is_transposed, down_shape.is_transposed) = (is_transposed, is_transposed);
        let mlp = Self {
            gate,
            up: up.resolve(reader, up_shape)?,
            down: down.resolve(reader, down_shape)?,
        };
        mlp.layers().try_for_each(|layer| layer.require_bias(layout.has_bias))?;
        Ok(mlp)
    }

    fn layers(&self) -> impl Iterator<Item = &StoredLayer<'a>> {
        let gate = if let StoredGate::Separate(gate) = &self.gate { Some(&**gate) } else { None };
        gate.into_iter().chain([&self.up, &self.down])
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
        let (gate, up_start) = match &self.gate {
            StoredGate::None => (None, 0),
            StoredGate::Separate(gate) => (Some(gate.read(&rows_from(0))?), 0),
            StoredGate::Fused => (Some(self.up.read(&rows_from(0))?), width),
        };
        let columns = Slice { matrix, part: 0..hidden, rows: 0..hidden, cols: share.clone() };
        let mlp = MlpWeights {
            gate,
            up: self.up.read(&rows_from(up_start))?,
            down: self.down.read(&columns)?,
        };
        // An adapter's factors are cut in the stored order.
        match self.square_block().filter(|_| !mlp.takes_adapters()) {
            Some(size) => width::with_whole_blocks(mlp, size, &share),
            None => Ok(mlp),
        }
    }

    /// The size of the FP8 blocks, if they divide the width of all weights at the same places.
    fn square_block(&self) -> Option<usize> {
        let format = self.down.format();
        let Some(Format::Fp8Block { rows, cols }) = format else { return None };
        let halves_agree = !matches!(self.gate, StoredGate::Fused)
            || self.down.shape.cols.is_multiple_of(rows) && !self.up.shape.is_interleaved;
        (rows == cols && halves_agree && self.layers().all(|layer| layer.format() == format))
            .then_some(rows)
    }
}

impl Reader<'_> {
    /// The usual names of an MLP's projections under `module`.
    fn mlp_names(&self, module: &str) -> [ExpertNames; 3] {
        let dot = if module.is_empty() { "" } else { "." };
        MLP_NAMES.map(|names| names.map(|name| self.path(&format!("{module}{dot}{name}"))))
    }

    /// Whether `module` is an MLP. For a config without shared experts transformers saves one of
    /// width 0, which counts only if it has a bias to add.
    pub(crate) fn has_mlp(&self, module: &str) -> bool {
        self.mlp_names(module).iter().any(|[_, up, down]| {
            let adds = || {
                !self.is_empty(&format!("{up}.weight")) || self.contains(&format!("{down}.bias"))
            };
            self.has_layer(up) && adds()
        })
    }

    /// A share of the width of the MLP at the reader's prefix, which must hold nothing else.
    pub(crate) fn read_whole_mlp(&self, layout: MlpLayout, shard: Shard) -> Result<MlpWeights> {
        let weights = self.read_mlp("", layout, shard)?;
        self.audit(&self.path(""), Loaded::Block)?;
        Ok(weights)
    }

    /// [`Self::read_whole_mlp`] with these names for gate, up and down. `shape` is the gate's.
    pub(crate) fn read_named_mlp(
        &self,
        names: [&str; 3],
        shape: WeightShape,
        shard: Shard,
    ) -> Result<MlpWeights> {
        let (names, layout) =
            (names.map(|name| self.path(name)), MlpLayout::gated(shape.rows, shape.cols));
        let weights =
            StoredMlp::open(&self.taking_adapters(), &names, layout, None)?.read(0, shard)?;
        // The projections may lie among a layer's other modules, which are not the MLP's to judge.
        names.iter().try_for_each(|name| self.audit(name, Loaded::Linear))?;
        Ok(weights)
    }

    /// A share of the width of the MLP `module`.
    pub(crate) fn read_mlp(
        &self,
        module: &str,
        layout: MlpLayout,
        shard: Shard,
    ) -> Result<MlpWeights> {
        let names = layout.detect(self, &self.path(module), self.mlp_names(module).into(), 0)?;
        StoredMlp::open(&self.taking_adapters(), &names, layout, None)?.read(0, shard)
    }

    /// A share of the width of the experts `held`, out of `count`.
    pub(crate) fn read_experts(
        &self,
        names: Option<&ExpertNames>,
        (held, count): (std::ops::Range<usize>, usize),
        layout: MlpLayout,
        shard: Shard,
    ) -> Result<Vec<MlpWeights>> {
        let candidates = match names {
            Some(names) => vec![names.each_ref().map(|name| self.path(name))],
            None => {
                let granite = GRANITE_NAMES.map(|name| self.path(name));
                [&self.mlp_names("experts.{}")[..], &self.mlp_names("experts"), &[granite]].concat()
            }
        };
        let names = layout.detect(self, &self.path(""), candidates, held.start)?;
        let in_use = &names[usize::from(!layout.is_gated)..];
        match in_use.iter().filter(|name| name.contains("{}")).count() {
            0 => {
                // A stack with biases is gpt-oss's, whose rows and activation differ too, so a
                // config that does not mention them would give wrong results.
                let layout = MlpLayout { has_bias: layout.has_bias.or(Some(false)), ..layout };
                let stack = StoredMlp::open(self, &names, layout, Some(count))?;
                held.map(|expert| stack.read(expert, shard)).collect()
            }
            indexed if indexed == in_use.len() => {
                let names_of = |expert: usize| {
                    names.each_ref().map(|name| name.replace("{}", &expert.to_string()))
                };
                let others = (0..count).filter(|expert| !held.contains(expert));
                others.flat_map(names_of).for_each(|name| self.leave_to_other_ranks(&name));
                held.map(|expert| {
                    StoredMlp::open(self, &names_of(expert), layout, None)?.read(0, shard)
                })
                .collect()
            }
            _ => bail!("the experts' names are {names:?}; expected `{{}}` in all or in none"),
        }
    }
}

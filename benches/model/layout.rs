//! The tensors of each layer of the benchmark's families, from a `config.json`.

use serde_json::Value;

/// The deviation of weights whose outputs join the residual stream. What the layers add is small
/// beside the embedding, so that tokens stay distinct and spread over the experts.
const QUIET: f32 = 1e-4;
pub const USUAL: f32 = 0.02;
/// The weight of a norm whose output joins the residual stream.
const QUIET_NORM: f32 = 0.01;

/// A tensor, or the several of a quantized layer.
#[derive(Clone, PartialEq)]
pub enum Part {
    Filled(Vec<usize>, f32),
    Random(Vec<usize>),
    Linear(Linear),
    /// One for each expert, in gpt-oss's spelling of MXFP4.
    Stack(Linear),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Linear {
    pub size: (usize, usize),
    pub deviation: f32,
    pub is_quantized: bool,
    /// How many of its kind a token is multiplied by.
    pub uses: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Attention {
    /// Multiplications of a query with a key and its value, over all heads.
    pub products: usize,
    /// Elements in the cache for a token.
    pub cached: usize,
    pub window: usize,
}

/// Of all routed experts it has only the first.
#[derive(Clone, Default, PartialEq)]
pub struct Layer {
    /// By their names in the layer.
    pub parts: Vec<(String, Part)>,
    /// The name of the router, which is not among `parts`.
    pub router: Option<String>,
    /// The branches that add to the residual stream. Any router is in the last.
    pub branches: usize,
    pub attention: Option<Attention>,
    /// Elements of the heads' recurrent state.
    pub state: usize,
}

pub struct Layout(pub Value);

impl Layout {
    /// Zero for a key that the config lacks.
    pub fn size(&self, key: &str) -> usize {
        self.0[key].as_u64().unwrap_or(0) as usize
    }

    /// Whether the model type begins with `family`.
    pub fn is(&self, family: &str) -> bool {
        self.0["model_type"].as_str().is_some_and(|name| name.starts_with(family))
    }

    pub fn experts(&self) -> usize {
        self.size("num_experts") + self.size("num_local_experts") + self.size("n_routed_experts")
    }

    pub fn top_k(&self) -> usize {
        self.size("num_experts_per_tok") + self.size("top_k_experts")
    }

    /// Of the module that holds the layers, and of the embedding and the final norm in it.
    pub fn names(&self) -> [&'static str; 3] {
        if self.is("nemotron") {
            ["backbone", "embeddings", "norm_f"]
        } else {
            ["model", "embed_tokens", "norm"]
        }
    }

    pub fn layer_name(&self, index: usize) -> String {
        format!("{}.layers.{index}", self.names()[0])
    }

    pub fn layers(&self) -> Vec<Layer> {
        let layer = |index| {
            let mut builder = Builder { layout: self, index, layer: Layer::default() };
            match self.0["hybrid_override_pattern"].as_str() {
                Some(letters) => builder.one_branch(letters.as_bytes()[index]),
                None => builder.two_branches(),
            }
            builder.layer
        };
        (0..self.size("num_hidden_layers")).map(layer).collect()
    }

    fn is_quantized(&self, name: &str) -> bool {
        let names = |entry: &str| {
            entry.strip_suffix('*').map_or(entry == name, |start| name.starts_with(start))
        };
        !(self.is("gpt_oss") && name.contains("self_attn") || plain_layers(&self.0).any(names))
    }
}

/// The layers that `config` leaves unquantized, by name or by the start of it before a `*`.
pub fn plain_layers(config: &Value) -> impl Iterator<Item = &str> {
    let lists = ["ignore", "modules_to_not_convert"].map(|key| &config["quantization_config"][key]);
    lists.into_iter().filter_map(Value::as_array).flatten().filter_map(Value::as_str)
}

struct Builder<'a> {
    layout: &'a Layout,
    index: usize,
    layer: Layer,
}

impl Builder<'_> {
    fn sizes<const N: usize>(&self, keys: [&str; N]) -> [usize; N] {
        keys.map(|key| self.layout.size(key))
    }

    fn one_branch(&mut self, letter: u8) {
        self.layer.branches = 1;
        self.norm("norm", 1.);
        match letter {
            b'M' => self.mamba(),
            b'*' => self.grouped_attention("mixer"),
            b'E' => self.moe("mixer."),
            _ => self.mlp("mixer", self.layout.size("intermediate_size"), 1),
        }
    }

    fn two_branches(&mut self) {
        let layout = self.layout;
        self.layer.branches = 2;
        self.norm("input_layernorm", 1.);
        if layout.0["layer_types"][self.index] == "linear_attention" {
            self.delta_net();
        } else if layout.is("deepseek") {
            self.latent_attention();
        } else {
            self.grouped_attention("self_attn");
        }
        let [width, dense_layers] = self.sizes(["intermediate_size", "first_k_dense_replace"]);
        if layout.is("gemma4") {
            self.mlp("mlp", width, 1);
            return self.gemma();
        }
        self.norm("post_attention_layernorm", 1.);
        if layout.experts() == 0 || self.index < dense_layers {
            self.mlp("mlp", width, 1);
        } else {
            self.moe(if layout.is("mixtral") { "block_sparse_moe." } else { "mlp." });
        }
    }

    fn gemma(&mut self) {
        self.moe("");
        self.filled("router.scale", &self.sizes(["hidden_size"]), 1.);
        self.filled("router.per_expert_scale", &[self.layout.experts()], 1.);
        self.filled("layer_scalar", &[1], 1.);
        self.norm("post_attention_layernorm", QUIET_NORM);
        self.norm("post_feedforward_layernorm", QUIET_NORM);
        for (side, suffix) in [("pre", ""), ("pre", "_2"), ("post", "_1"), ("post", "_2")] {
            self.norm(&format!("{side}_feedforward_layernorm{suffix}"), 1.);
        }
    }

    fn grouped_attention(&mut self, module: &str) {
        let layout = self.layout;
        let [hidden, heads, layers] =
            self.sizes(["hidden_size", "num_attention_heads", "num_hidden_layers"]);
        // Gemma's last layer is global, whatever the config says.
        let slides = layout.0["layer_types"][self.index] == "sliding_attention"
            && !(layout.is("gemma4") && self.index + 1 == layers);
        let has_no_values = layout.is("gemma4") && !slides;
        let [width, kv_heads] = self.sizes(match has_no_values {
            true => ["global_head_dim", "num_global_key_value_heads"],
            false => ["head_dim", "num_key_value_heads"],
        });
        let width = if width == 0 { hidden / heads } else { width };
        let (q, kv) = (heads * width, kv_heads * width);
        let window = if slides { layout.size("sliding_window") } else { usize::MAX };
        self.layer.attention = Some(Attention { products: 2 * q, cached: 2 * kv, window });
        if layout.is("qwen3") || layout.is("gemma4") {
            self.filled(&format!("{module}.q_norm.weight"), &[width], 1.);
            self.filled(&format!("{module}.k_norm.weight"), &[width], 1.);
        }
        let gate = if layout.is("qwen3_5") { q } else { 0 };
        let sizes =
            [("o", hidden, q), ("q", q + gate, hidden), ("k", kv, hidden), ("v", kv, hidden)];
        for &(name, rows, cols) in &sizes[..if has_no_values { 3 } else { 4 }] {
            self.linear(&format!("{module}.{name}_proj"), (rows, cols), 1);
            if layout.is("gpt_oss") {
                self.filled(&format!("{module}.{name}_proj.bias"), &[rows], 0.);
                self.filled(&format!("{module}.sinks"), &[heads], 1.);
            }
        }
    }

    fn latent_attention(&mut self) {
        let [hidden, heads, rank] =
            self.sizes(["hidden_size", "num_attention_heads", "kv_lora_rank"]);
        let [plain, rope, value] =
            self.sizes(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]);
        let products = heads * (plain + rope + value);
        self.layer.attention =
            Some(Attention { products, cached: rank + rope, window: usize::MAX });
        self.filled("self_attn.kv_a_layernorm.weight", &[rank], 1.);
        self.linear("self_attn.q_proj", (heads * (plain + rope), hidden), 1);
        self.linear("self_attn.kv_a_proj_with_mqa", (rank + rope, hidden), 1);
        self.linear("self_attn.kv_b_proj", (heads * (plain + value), rank), 1);
        self.linear("self_attn.o_proj", (hidden, heads * value), 1);
    }

    fn delta_net(&mut self) {
        let [hidden, taps] = self.sizes(["hidden_size", "linear_conv_kernel_dim"]);
        let heads = self.sizes(["linear_num_key_heads", "linear_num_value_heads"]);
        let widths = self.sizes(["linear_key_head_dim", "linear_value_head_dim"]);
        let (channels, values) = self.scan("linear_attn", heads, widths, taps);
        self.filled("linear_attn.norm.weight", &[widths[1]], 1.);
        for (name, rows) in [("qkv", channels), ("z", values), ("a", heads[1]), ("b", heads[1])] {
            self.linear(&format!("linear_attn.in_proj_{name}"), (rows, hidden), 1);
        }
    }

    fn mamba(&mut self) {
        let [hidden, taps, groups, heads] =
            self.sizes(["hidden_size", "conv_kernel", "n_groups", "mamba_num_heads"]);
        let widths = self.sizes(["ssm_state_size", "mamba_head_dim"]);
        let (channels, values) = self.scan("mixer", [groups, heads], widths, taps);
        self.filled("mixer.norm.weight", &[values], 1.);
        self.filled("mixer.conv1d.bias", &[channels], 0.);
        self.filled("mixer.D", &[heads], 1.);
        self.linear("mixer.in_proj", (values + channels + heads, hidden), 1);
    }

    /// What both kinds of recurrent layer have. Gives the convolved channels, and those of the values.
    fn scan(
        &mut self,
        module: &str,
        heads: [usize; 2],
        widths: [usize; 2],
        taps: usize,
    ) -> (usize, usize) {
        let values = heads[1] * widths[1];
        let channels = 2 * heads[0] * widths[0] + values;
        self.layer.state = widths[0] * values;
        self.filled(&format!("{module}.A_log"), &[heads[1]], -1.);
        self.filled(&format!("{module}.dt_bias"), &[heads[1]], 0.);
        self.layer
            .parts
            .push((format!("{module}.conv1d.weight"), Part::Random(vec![channels, 1, taps])));
        self.linear(&format!("{module}.out_proj"), (self.layout.size("hidden_size"), values), 1);
        (channels, values)
    }

    /// `block` is the start of its names.
    fn moe(&mut self, block: &str) {
        let layout = self.layout;
        let [hidden, narrow, wide] =
            self.sizes(["hidden_size", "moe_intermediate_size", "intermediate_size"]);
        let (width, experts) = (if narrow == 0 { wide } else { narrow }, layout.experts());
        let router = if layout.is("gpt_oss") {
            "router"
        } else if layout.is("gemma4") {
            "router.proj"
        } else {
            "gate"
        };
        self.layer.router = Some(format!("{block}{router}"));
        if layout.is("gpt_oss") {
            self.filled(&format!("{block}router.bias"), &[experts], 0.);
            for (name, size) in
                [("gate_up_proj", (2 * width, hidden)), ("down_proj", (hidden, width))]
            {
                let name = format!("{block}experts.{name}");
                self.filled(&format!("{name}_bias"), &[experts, size.0], 0.);
                let stack = Part::Stack(self.matrix(&name, size, layout.top_k()));
                self.layer.parts.push((name, stack));
            }
            return;
        }
        self.mlp(&format!("{block}experts.0"), width, layout.top_k());
        let [count, of_qwen, of_nemotron] = self.sizes([
            "n_shared_experts",
            "shared_expert_intermediate_size",
            "moe_shared_expert_intermediate_size",
        ]);
        if of_nemotron > 0 {
            self.mlp(&format!("{block}shared_experts"), of_nemotron, 1);
            self.filled(&format!("{block}gate.e_score_correction_bias"), &[experts], 0.);
        } else if of_qwen > 0 {
            self.mlp(&format!("{block}shared_expert"), of_qwen, 1);
            self.layer
                .parts
                .push((format!("{block}shared_expert_gate.weight"), Part::Random(vec![1, hidden])));
        } else if count > 0 {
            self.mlp(&format!("{block}shared_experts"), count * width, 1);
        }
    }

    fn mlp(&mut self, name: &str, width: usize, uses: usize) {
        let hidden = self.layout.size("hidden_size");
        if !self.layout.is("nemotron") {
            self.linear(&format!("{name}.gate_proj"), (width, hidden), uses);
        }
        self.linear(&format!("{name}.up_proj"), (width, hidden), uses);
        self.linear(&format!("{name}.down_proj"), (hidden, width), uses);
    }

    fn linear(&mut self, name: &str, size: (usize, usize), uses: usize) {
        self.layer.parts.push((name.into(), Part::Linear(self.matrix(name, size, uses))));
    }

    fn matrix(&self, name: &str, size: (usize, usize), uses: usize) -> Linear {
        let is_quiet = [".o_proj", ".out_proj", ".down_proj"].iter().any(|end| name.ends_with(end));
        let is_quantized =
            self.layout.is_quantized(&format!("{}.{name}", self.layout.layer_name(self.index)));
        Linear { size, deviation: if is_quiet { QUIET } else { USUAL }, is_quantized, uses }
    }

    fn norm(&mut self, name: &str, value: f32) {
        self.filled(&format!("{name}.weight"), &self.sizes(["hidden_size"]), value);
    }

    fn filled(&mut self, name: &str, dims: &[usize], value: f32) {
        self.layer.parts.push((name.into(), Part::Filled(dims.into(), value)));
    }
}

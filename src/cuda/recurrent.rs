//! The choice and launch of the kernels of recurrent layers.

use super::abi::{self, CHUNK_BYTES, CHUNK_TOKENS, FUSED_TAPS, Pointer, SCAN_WIDTH, Strided};
use super::call::Call;
use super::gate::GatedNorm;
use crate::format::limits::{MAX_FEATURES, MAX_TOKENS};
use crate::format::{L2_NORM_EPS, ScanHeads, ScanRule};
use candle_core::{CudaDevice, CudaStorage, DType, Result, Tensor};
use std::ops::Range;

/// A quarter of a chunk. Sequences up to this length go token by token, in one launch.
const MOST_SERIAL_TOKENS: usize = CHUNK_TOKENS / 4;

/// The arrays of `ops::Spans`.
pub(crate) struct Spans<'a> {
    pub lengths: &'a [usize],
    pub starts: &'a Tensor,
    pub before: &'a Tensor,
    pub saves: &'a Tensor,
    pub is_in_place: bool,
}

impl Spans<'_> {
    /// From the first to the last sequence whose length is wanted, if there is any.
    fn range(&self, is_wanted: impl Fn(&usize) -> bool) -> Option<Range<usize>> {
        let first = self.lengths.iter().position(&is_wanted)?;
        Some(first..self.lengths.iter().rposition(is_wanted)? + 1)
    }

    fn args(&self, call: &mut Call, range: Range<usize>) -> Result<abi::Spans> {
        let skipped = 4 * range.start as Pointer;
        Ok(abi::Spans {
            starts: call.read(self.starts)? + skipped,
            before: call.read(self.before)? + skipped,
            saves: call.read(self.saves)?,
            count: range.len() as i32,
            rows: self.lengths[range].iter().sum::<usize>() as i32,
        })
    }

    /// A convolution's arguments, without its weights.
    fn input(&self, call: &mut Call, x: &Tensor) -> Result<abi::Conv> {
        Ok(abi::Conv {
            spans: self.args(call, 0..self.lengths.len())?,
            x: Strided::of(call, x)?,
            channels: x.dim(1)? as i64,
            dtype: x.dtype().into(),
            ..Default::default()
        })
    }
}

pub(crate) struct Conv<'a> {
    pub weight: &'a Tensor,
    pub bias: &'a Tensor,
    pub pool: &'a Tensor,
}

impl Conv<'_> {
    pub fn run(&self, device: &CudaDevice, x: &Tensor, spans: &Spans) -> Result<CudaStorage> {
        Call::produce(device, (x.dtype(), x.elem_count()), |call, out| {
            let input = spans.input(call, x)?;
            let args = abi::Conv { out, ..self.args(call, input)? };
            // SAFETY: the op checked the shapes, and the cache gave the spans states of this pool.
            unsafe { call.launch(abi::fp8_short_conv, &args) }
        })
    }

    fn args(&self, call: &mut Call, input: abi::Conv) -> Result<abi::Conv> {
        Ok(abi::Conv {
            weight: call.read(self.weight)?,
            bias: call.read(self.bias)?,
            pool: call.read(self.pool)?,
            taps: (self.weight.elem_count() / self.bias.elem_count()) as i32,
            ..input
        })
    }
}

pub(crate) struct Scan<'a> {
    pub rule: ScanRule,
    pub heads: ScanHeads,
    pub constants: &'a Tensor,
    pub step_limits: [f32; 2],
    pub x: &'a Tensor,
    pub steps: &'a Tensor,
    pub betas: Option<&'a Tensor>,
    pub pool: &'a Tensor,
    pub conv: Option<Conv<'a>>,
    pub norm: Option<GatedNorm<'a>>,
    pub spans: Spans<'a>,
}

impl Scan<'_> {
    pub fn run(&self, device: &CudaDevice) -> Result<CudaStorage> {
        let (dtype, len) = (self.x.dtype(), self.x.dim(0)? * self.heads.values());
        Call::produce(device, (dtype, len), |call, out| {
            let input = self.spans.input(call, self.x)?;
            let most_serial = self.most_serial_tokens(input.x);
            let [of_short, of_long] = self.convolve(call, input, most_serial)?;
            let mut args = self.args(call, of_short, out)?;
            args.most_serial_tokens = most_serial as i32;
            let norm = self.norm.as_ref().map(|norm| norm.args(call, out)).transpose()?;
            let fuses = |norm: &abi::GatedNorm| {
                self.spans.lengths.iter().all(|&tokens| tokens <= most_serial)
                    && args.is_vectorized != 0
                    && norm.width == args.value_width
                    && self.heads.value_width <= SCAN_WIDTH
                    && self.is_aligned(norm.gate, 4)
            };
            let Some(norm) = norm.filter(|norm| !fuses(norm)) else {
                args.norm = norm.unwrap_or_default();
                return self.scan(call, args, of_long);
            };
            args.out = call.scratch(len * dtype.size_in_bytes());
            self.scan(call, args, of_long)?;
            // SAFETY: the op checked the shapes, and the scan has written all of `args.out`.
            unsafe { call.launch(abi::fp8_gated_norm, &abi::GatedNorm { x: args.out, ..norm }) }
        })
    }

    /// Longer sequences run in chunks.
    fn most_serial_tokens(&self, x: Strided) -> usize {
        // The chunks read a convolution's output, which is aligned.
        let x = if self.conv.is_some() { Strided::default() } else { x };
        // The tensor cores take the state in the inputs' type, and it may not fit F16.
        let suits_chunks = self.x.dtype() == DType::BF16
            && self.heads.key_width <= SCAN_WIDTH
            && self.is_aligned(x, 8)
            && x.stride <= MAX_FEATURES as i64;
        if suits_chunks { MOST_SERIAL_TOKENS } else { MAX_TOKENS }
    }

    /// Convolves the sequences that `fp8_scan_tokens` does not convolve itself. Gives that kernel's
    /// input, and the chunks'.
    fn convolve(
        &self,
        call: &mut Call,
        input: abi::Conv,
        most_serial: usize,
    ) -> Result<[abi::Conv; 2]> {
        let Some(conv) = &self.conv else { return Ok([input; 2]) };
        let args = conv.args(call, input)?;
        // Several blocks of that kernel read a key's state, so none may overwrite it.
        let fuses = args.taps == FUSED_TAPS as i32 && !self.spans.is_in_place;
        let most_skipped = if fuses { most_serial } else { 0 };
        let Some(range) = self.spans.range(|&tokens| tokens > most_skipped) else {
            return Ok([args; 2]);
        };
        let out = call.scratch(self.x.elem_count() * self.x.dtype().size_in_bytes());
        let (spans, most_skipped) = (self.spans.args(call, range)?, most_skipped as i32);
        // SAFETY: the op checked the shapes, and the cache gave the spans states of this pool.
        unsafe {
            call.launch(abi::fp8_short_conv, &abi::Conv { spans, out, most_skipped, ..args })?
        };
        let convolved = abi::Conv { x: Strided { data: out, stride: input.channels }, ..input };
        Ok([if fuses { args } else { convolved }, convolved])
    }

    fn args(&self, call: &mut Call, input: abi::Conv, out: Pointer) -> Result<abi::Scan> {
        let ScanHeads { key_heads, value_heads, key_width, value_width } = self.heads;
        let [q_col, k_col, v_col] = self.rule.columns(self.heads).map(|col| col as i32);
        Ok(abi::Scan {
            input,
            steps: Strided::of(call, self.steps)?,
            betas: self.betas.map_or(Ok(Strided::default()), |betas| Strided::of(call, betas))?,
            constants: call.read(self.constants)?,
            pool: call.read(self.pool)?,
            out,
            key_heads: key_heads as i32,
            value_heads: value_heads as i32,
            key_width: key_width as i32,
            value_width: value_width as i32,
            q_col,
            k_col,
            v_col,
            least_step: self.step_limits[0],
            most_step: self.step_limits[1],
            l2_norm_eps: L2_NORM_EPS,
            is_vectorized: (key_width <= SCAN_WIDTH && self.is_aligned(input.x, 4)).into(),
            ..Default::default()
        })
    }

    /// Whether each head of `rows` is whole, aligned runs of so many channels.
    fn is_aligned(&self, rows: Strided, channels: usize) -> bool {
        let first = rows.data as usize / self.x.dtype().size_in_bytes();
        let ScanHeads { key_width, value_width, .. } = self.heads;
        (first | rows.stride as usize | key_width | value_width).is_multiple_of(channels)
    }

    fn scan(&self, call: &mut Call, mut args: abi::Scan, of_long: abi::Conv) -> Result<()> {
        let most = args.most_serial_tokens as usize;
        if let Some(short) = self.spans.range(|&tokens| tokens <= most) {
            args.input.spans = self.spans.args(call, short)?;
            // SAFETY: the op checked the shapes, and the cache gave the spans states of these pools.
            unsafe { call.launch(abi::fp8_scan_tokens, &args)? }
        }
        let Some(long) = self.spans.range(|&tokens| tokens > most) else { return Ok(()) };
        args.input = abi::Conv { spans: self.spans.args(call, long.clone())?, ..of_long };
        let chunks = args.input.spans.rows as usize / CHUNK_TOKENS + long.len();
        args.chunks = call.scratch(chunks * self.heads.value_heads * CHUNK_BYTES);
        // SAFETY: as above, and there is room for every chunk.
        unsafe { call.launch(abi::fp8_scan_chunks, &args) }
    }
}

//! Which adapters a weight may get.

use super::{Slice, StoredLayer, WeightShape};
use crate::adapter::Target;
use candle_core::{Result, bail};

impl StoredLayer<'_> {
    /// `None` if the weight can have no adapter, which keeps its layer on the fastest path.
    pub(super) fn target(&self, slice: &Slice) -> Result<Option<Target>> {
        let (quant, layer) = (&self.reader.quant, &self.name);
        if !quant.own_adapter.is_empty() && quant.folder.names_from(layer).next().is_none() {
            bail!(
                "{layer}: the VarBuilder renames tensors, so the PEFT adapter beside the weights \
                 cannot be matched; expected the checkpoint's names, or the adapter in another folder"
            )
        }
        let (own, adapters) = (quant.own_adapter.get(layer), &quant.adapters);
        let WeightShape { matrices, rows, cols, is_transposed, is_interleaved } = self.shape;
        let is_plain = matrices.is_none() && !is_transposed && !is_interleaved;
        if !(self.reader.takes_adapters && is_plain) {
            let Some(factors) = own else { return Ok(None) };
            bail!(
                "{}: the PEFT adapter beside the weights is for {layer}, which takes none; expected \
                 a linear layer or a dense MLP, and no router or routed expert",
                factors.name
            )
        }
        Ok((own.is_some() || adapters.is_some()).then(|| Target {
            layer: layer.clone(),
            dims: [rows, cols],
            rows: slice.part.start + slice.rows.start..slice.part.start + slice.rows.end,
            cols: slice.cols.clone(),
            dtype: self.reader.dtype,
            own: own.cloned(),
            adapters: adapters.clone(),
        }))
    }
}

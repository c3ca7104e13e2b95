//! A `.pt2` file: a zip archive of the program and the tensors that it holds.

use std::{
    collections::BTreeMap,
    io::{Cursor, Read},
};

use bytes::Bytes;
use ndarray::{ArrayView, IxDyn, ShapeBuilder};
use serde::Deserialize;
use shardwise_graph::{TensorType, Values, map_values};
use zip::ZipArchive;

use super::{schema::TensorMeta, symbolic::Symbols};
use crate::{
    error::{Result, ensure, error},
    onnx::data,
};

/// PyTorch compresses nothing, so an archive may expand only to this much, and this many times its own size.
const FREE_BYTES: u64 = 256 << 20;
const MOST_RATIO: u64 = 10;

pub struct Archive {
    zip: ZipArchive<Cursor<Bytes>>,
    /// The folder that holds everything.
    root: String,
    /// Each tensor with the entry that holds its storage.
    stored: BTreeMap<String, (String, TensorMeta)>,
}

#[derive(Deserialize)]
struct Listing {
    config: BTreeMap<String, Payload>,
}

#[derive(Deserialize)]
struct Payload {
    path_name: String,
    use_pickle: bool,
    tensor_meta: Option<TensorMeta>,
}

impl Archive {
    /// The archive and its program.
    pub fn open(bytes: Bytes) -> Result<(Self, Vec<u8>)> {
        const CURE: &str = "write it with torch.export.save, from PyTorch 2.9 or later";
        let most = FREE_BYTES + MOST_RATIO * bytes.len() as u64;
        let mut zip = ZipArchive::new(Cursor::new(bytes)).map_err(|cause| error!("{cause}; {CURE}"))?;
        let sizes = (0..zip.len()).map(|index| zip.by_index_raw(index).map_or(0, |entry| entry.size()));
        let total = sizes.fold(0, u64::saturating_add);
        ensure!(total <= most, "the archive expands to {total} bytes, and the limit for its size is {most}; {CURE}");
        let mut names = zip.file_names().flatten();
        let root = names.find_map(|name| name.strip_suffix("models/model.json").map(str::to_owned));
        drop(names);
        let root = root.ok_or_else(|| error!("the archive holds no exported program; {CURE}"))?;
        let mut archive = Self { zip, root, stored: BTreeMap::new() };
        for kind in ["weights", "constants"] {
            let Ok(text) = archive.entry(&format!("data/{kind}/model_{kind}_config.json")) else { continue };
            let listing: Listing = serde_json::from_slice(&text).map_err(|cause| error!("its {kind}: {cause}"))?;
            for (name, payload) in listing.config.into_iter().filter(|(_, payload)| !payload.use_pickle) {
                let entry = format!("data/{kind}/{}", payload.path_name);
                archive.stored.extend(payload.tensor_meta.map(|meta| (name, (entry, meta))));
            }
        }
        let program = archive.entry("models/model.json")?;
        Ok((archive, program))
    }

    fn entry(&mut self, path: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let file = self.zip.by_name(&format!("{}{path}", self.root)).map_err(std::io::Error::from);
        // An entry may hold more than it declares.
        let read = file.and_then(|file| {
            let declared = file.size();
            file.take(declared + 1).read_to_end(&mut bytes)
        });
        read.map_err(|cause| error!("`{path}`: {cause}"))?;
        Ok(bytes)
    }

    /// `None` if the archive lacks them, as it does for a model on the meta device.
    pub fn values(&mut self, name: &str, ty: &TensorType) -> Option<Values> {
        let (entry, meta) = self.stored.get(name)?;
        let symbols = Symbols::new(BTreeMap::new());
        let (mut strides, mut offset) = (symbols.sizes(&meta.strides)?, symbols.value(&meta.storage_offset)? as usize);
        if meta.is_complex() {
            strides = strides.into_iter().map(|stride| stride.saturating_mul(2)).chain([1]).collect();
            offset = offset.saturating_mul(2);
        }
        let bytes = self.entry(&entry.clone()).ok()?;
        let storage = data::values(&bytes, &TensorType::new(ty.dtype, [bytes.len() as u64 / ty.dtype.bytes()]));
        let sizes = |sizes: &[u64]| IxDyn(&sizes.iter().map(|&size| size as usize).collect::<Vec<_>>());
        let layout = (strides.len() == ty.shape.len()).then(|| sizes(&ty.shape).strides(sizes(&strides)))?;
        Some(map_values!(storage, |array| {
            ArrayView::from_shape(layout, array.as_slice()?.get(offset..)?).ok()?.as_standard_layout().into_owned()
        }))
    }
}

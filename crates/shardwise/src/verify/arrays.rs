//! NumPy's `.npz` files: a zip with a `.npy` file for each array.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Write};
use std::path::Path;

use half::f16;
use indexmap::IndexMap;
use ndarray::{ArrayD, ShapeBuilder};
use npyz::{AutoSerialize, Deserialize, NpyFile, Order, TypeChar, WriteOptions, WriterBuilder};
use shardwise_graph::{DType, Values};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::Error;

/// Every element is widened to 8 bytes, and `verify` runs only what fits in a few GiB.
const MOST_MEBIBYTES: u64 = 512;
const RECORDS: &str = "it holds records, not numbers";

/// Named arrays, each with its element type.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Arrays(pub IndexMap<String, (DType, Values)>);

impl Arrays {
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let refuse = |cause: String| Error::Verify(format!("cannot read {}: {cause}", path.display()));
        let file = File::open(path).map_err(|cause| refuse(cause.to_string()))?;
        let no_zip = |_| refuse("it is no .npz file; write it with numpy.savez(file, NAME=array)".to_owned());
        let mut archive = ZipArchive::new(BufReader::new(file)).map_err(no_zip)?;
        let count = archive.len();
        let sizes = (0..count).map(|index| archive.by_index_raw(index).map_or(0, |entry| entry.size()));
        if sizes.fold(0, u64::saturating_add) > MOST_MEBIBYTES << 20 {
            return Err(refuse(format!("it expands to more than the limit of {MOST_MEBIBYTES} MiB")));
        }
        let entry = |index| -> io::Result<_> {
            let file = archive.by_index(index)?;
            let (name, declared, mut bytes) = (file.name()?.to_string(), file.size(), Vec::new());
            let name = name.strip_suffix(".npy").unwrap_or(&name);
            // An entry may hold more than it declares.
            let array = file.take(declared + 1).read_to_end(&mut bytes).and_then(|_| read(&bytes));
            Ok((name.to_owned(), array.map_err(|cause| io::Error::other(format!("the array '{name}': {cause}")))?))
        };
        (0..count).map(entry).collect::<Result<_, _>>().map(Self).map_err(|cause| refuse(cause.to_string()))
    }

    /// Replaces the file in one step. NumPy has no bfloat16, so that is written as float32.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        crate::output::write(path.as_ref(), || {
            let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
            for (name, (dtype, values)) in &self.0 {
                let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
                archive.start_file(format!("{name}.npy"), stored)?;
                write(&mut archive, *dtype, values)?;
            }
            Ok(archive.finish()?.into_inner())
        })
    }
}

pub(super) fn numpy_name(dtype: DType) -> String {
    let sort = match dtype {
        DType::Bool => return "bool".to_owned(),
        DType::Bf16 => return "float32".to_owned(),
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => "uint",
        _ if dtype.is_float() => "float",
        _ => "int",
    };
    format!("{sort}{}", 8 * dtype.bytes())
}

/// Parsing a header takes twice as long for each bracket inside another, and an array of numbers has just two.
fn check_header(bytes: &[u8]) -> io::Result<()> {
    let header = match bytes.get(6..).unwrap_or_default() {
        [1, _, a, b, rest @ ..] => rest.get(..u16::from_le_bytes([*a, *b]).into()),
        [_, _, a, b, 0, 0, rest @ ..] => rest.get(..u16::from_le_bytes([*a, *b]).into()),
        _ => None,
    };
    match header.map(|header| header.iter().filter(|byte| b"([{".contains(byte)).count()) {
        None => Err(io::Error::other("it is damaged, or is no .npy array")),
        Some(3..) => Err(io::Error::other(RECORDS)),
        Some(_) => Ok(()),
    }
}

fn read(bytes: &[u8]) -> io::Result<(DType, Values)> {
    fn array<T: Deserialize, U: Clone>(file: NpyFile<&[u8]>, widen: fn(T) -> U) -> io::Result<ArrayD<U>> {
        let shape =
            Vec::from_iter(file.shape().iter().map(|&size| size as usize)).set_f(file.order() == Order::Fortran);
        let mut elements = Vec::new();
        for element in file.data::<T>().map_err(io::Error::other)? {
            elements.push(widen(element?));
        }
        Ok(ArrayD::from_shape_vec(shape, elements).map_err(io::Error::other)?.as_standard_layout().into_owned())
    }
    check_header(bytes)?;
    let file = NpyFile::new(bytes)?;
    let npyz::DType::Plain(ty) = file.dtype() else { return Err(io::Error::other(RECORDS)) };
    Ok(match (ty.type_char(), ty.size_field()) {
        (TypeChar::Bool, _) => (DType::Bool, Values::Int(array::<bool, _>(file, i64::from)?)),
        (TypeChar::Int, 1) => (DType::I8, Values::Int(array::<i8, _>(file, i64::from)?)),
        (TypeChar::Int, 2) => (DType::I16, Values::Int(array::<i16, _>(file, i64::from)?)),
        (TypeChar::Int, 4) => (DType::I32, Values::Int(array::<i32, _>(file, i64::from)?)),
        (TypeChar::Int, 8) => (DType::I64, Values::Int(array::<i64, _>(file, i64::from)?)),
        (TypeChar::Uint, 1) => (DType::U8, Values::Int(array::<u8, _>(file, i64::from)?)),
        (TypeChar::Uint, 2) => (DType::U16, Values::Int(array::<u16, _>(file, i64::from)?)),
        (TypeChar::Uint, 4) => (DType::U32, Values::Int(array::<u32, _>(file, i64::from)?)),
        (TypeChar::Uint, 8) => (DType::U64, Values::Int(array(file, u64::cast_signed)?)),
        (TypeChar::Float, 2) => (DType::F16, Values::Float(array::<f16, _>(file, f64::from)?)),
        (TypeChar::Float, 4) => (DType::F32, Values::Float(array::<f32, _>(file, f64::from)?)),
        (TypeChar::Float, 8) => (DType::F64, Values::Float(array::<f64, _>(file, f64::from)?)),
        _ => return Err(io::Error::other(format!("its type {ty} is none of bool, int, uint and float"))),
    })
}

fn write(to: impl Write, dtype: DType, values: &Values) -> io::Result<()> {
    fn array<T: Copy, U: AutoSerialize>(to: impl Write, array: &ArrayD<T>, narrow: fn(T) -> U) -> io::Result<()> {
        let shape = Vec::from_iter(array.shape().iter().map(|&size| size as u64));
        let mut writer = WriteOptions::new().default_dtype().shape(&shape).writer(to).begin_nd()?;
        writer.extend(array.iter().copied().map(narrow))?;
        writer.finish()
    }
    match (dtype, values) {
        (DType::F16, Values::Float(floats)) => array(to, floats, f16::from_f64),
        (DType::Bf16 | DType::F32, Values::Float(floats)) => array(to, floats, |x| x as f32),
        (_, Values::Float(floats)) => array(to, floats, |x| x),
        (DType::Bool, Values::Int(ints)) => array(to, ints, |x| x != 0),
        (DType::I8, Values::Int(ints)) => array(to, ints, |x| x as i8),
        (DType::I16, Values::Int(ints)) => array(to, ints, |x| x as i16),
        (DType::I32, Values::Int(ints)) => array(to, ints, |x| x as i32),
        (DType::U8, Values::Int(ints)) => array(to, ints, |x| x as u8),
        (DType::U16, Values::Int(ints)) => array(to, ints, |x| x as u16),
        (DType::U32, Values::Int(ints)) => array(to, ints, |x| x as u32),
        (DType::U64, Values::Int(ints)) => array(to, ints, i64::cast_unsigned),
        (_, Values::Int(ints)) => array(to, ints, |x| x),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_header_of_nested_brackets_or_of_no_end_is_refused() {
        let nested = [b"\x93NUMPY\x01\x00\xc8\x00".as_slice(), &[b'{'; 200]].concat();
        assert_eq!(super::read(&nested).unwrap_err().to_string(), super::RECORDS);
        assert!(super::read(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{").unwrap_err().to_string().contains("damaged"));
    }
}

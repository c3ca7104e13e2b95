//! `shardwise._native`, which `python/shardwise/_native.pyi` describes.

mod error;
mod graph;
mod interrupt;
mod plan;
mod rank;
mod timing;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `shardwise` command and returns its exit status.
#[pyfunction(signature = (words, reader = None))]
fn run(py: Python, words: Vec<OsString>, reader: Option<Py<PyAny>>) -> u8 {
    let reader = reader.as_ref();
    py.detach(|| {
        shardwise_cli::run(words, &|path, options| graph::read_for_command(reader, path, options), Some(&timing::take))
    })
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<graph::Graph>()?;
    module.add_class::<graph::Program>()?;
    module.add_class::<plan::Plan>()?;
    module.add_class::<rank::Rank>()?;
    module.add_function(wrap_pyfunction!(plan::plan, module)?)?;
    module.add_function(wrap_pyfunction!(plan::sweep, module)?)?;
    module.add_function(wrap_pyfunction!(run, module)?)
}

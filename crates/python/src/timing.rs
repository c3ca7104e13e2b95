//! The timings that `shardwise calibrate` has PyTorch take.

use pyo3::prelude::*;
use pythonize::depythonize;
use shardwise::Error;
use shardwise::calibrate::Timings;

pub fn take() -> Result<Option<Timings>, Error> {
    Python::attach(|py| {
        let module = py.import("shardwise.timing").map_err(|error| {
            Error::Options(format!("timing devices needs PyTorch, as in `pip install 'shardwise[torch]'`: {error}"))
        })?;
        let timings = module.call_method0("timings").and_then(|found| Ok(depythonize(&found)?));
        timings.map_err(|error| Error::Options(error.value(py).to_string()))
    })
}

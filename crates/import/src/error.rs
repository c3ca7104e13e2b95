//! The one error of this crate.

use shardwise_graph::ShapeError;

/// Why a model cannot be read: the cause and, where there is one, the cure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ImportError(pub(crate) String);

pub(crate) type Result<T> = std::result::Result<T, ImportError>;

impl From<ShapeError> for ImportError {
    fn from(error: ShapeError) -> Self {
        Self(error.0)
    }
}

macro_rules! error {
    ($($message:tt)*) => { $crate::ImportError(format!($($message)*)) };
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($($message)*));
        }
    };
}

pub(crate) use {ensure, error};

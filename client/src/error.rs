//! How a request can fail.

use std::time::Duration;

use kube::core::Status;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing was sent.
    #[error("cannot reach the server at {0}")]
    Unreachable(String),
    /// A write that fails this way may still have been made.
    #[error("the server did not answer within {0:?}")]
    Timeout(Duration),
    /// A write that fails this way may still have been made.
    #[error("the connection to the server broke: {0}")]
    Broken(String),
    #[error("{}", .0.message)]
    Refused(Box<Status>),
    #[error("{0}")]
    Malformed(String),
}

impl Error {
    /// The HTTP status with which the server refused.
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused(status) = self { Some(status.code) } else { None }
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            kube::Error::Service(cause) => {
                cause.downcast().map_or_else(|other| Self::Broken(chain(&*other)), |own| *own)
            }
            kube::Error::SerdeError(cause) => cause.into(),
            kube::Error::ReadEvents(cause) => Self::Broken(root_cause(&cause)),
            other => Self::Broken(chain(&other)),
        }
    }
}

impl From<kube::runtime::watcher::Error> for Error {
    fn from(error: kube::runtime::watcher::Error) -> Self {
        use kube::runtime::watcher::Error as Watcher;
        match error {
            Watcher::InitialListFailed(cause) | Watcher::WatchStartFailed(cause) | Watcher::WatchFailed(cause) => {
                cause.into()
            }
            Watcher::WatchError(status) => Self::Refused(status),
            other => Self::Malformed(other.to_string()),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(cause: serde_json::Error) -> Self {
        Self::Malformed(format!("the server's answer cannot be read: {cause}"))
    }
}

/// An error and its causes on one line, without the causes that a message already repeats.
pub fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |cause| cause.source()).last().map(ToString::to_string).unwrap_or_default()
}

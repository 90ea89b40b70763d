//! A cache that a team shares: a folder or an S3 bucket.

mod connector;
mod options;
mod outage;
mod s3;
mod service_error;
mod transfers;
mod variables;

pub use options::RemoteOptions;
pub use transfers::Remote;

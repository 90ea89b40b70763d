//! A cache that a team shares: a folder or an S3 bucket.

mod connector;
mod options;
mod s3;
mod transfers;

pub use options::RemoteOptions;
pub use transfers::Remote;

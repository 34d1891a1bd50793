//! A fabric's figures for Prometheus: [`render`] writes them, and an [`Exporter`] serves them over
//! HTTP to those who can say who they are.

mod http;
mod peer;
mod text;

pub use self::http::{Exporter, Reader, Refused};
pub use self::text::render;

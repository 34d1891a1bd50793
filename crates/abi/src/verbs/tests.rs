//! Has the C compiler check every size, offset and constant against the system's header.

use std::fmt::Write as _;
use std::process::Command;

use super::*;

pub(crate) struct Layout {
    pub name: &'static str,
    pub size: usize,
    /// Name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// Structures that newer headers extend. Their callers pass a size or never allocate them.
const GROWING: [&str; 4] = ["ibv_device_attr_ex", "ibv_port_attr", "ibv_qp_ex", "verbs_context"];

fn c_type(name: &str) -> String {
    let member = |path| format!("__typeof__(((struct ibv_send_wr *)0)->{path})");
    match name.strip_prefix("send_wr_") {
        Some("target") => member("wr".to_owned()),
        Some("bind_mw") => member("bind_mw".to_owned()),
        Some(target) => member(format!("wr.{target}")),
        None if name == "ibv_gid" => "union ibv_gid".to_owned(),
        None if name == "rdma_ucm_event_param" => {
            "__typeof__(((struct rdma_ucm_event_resp *)0)->param)".to_owned()
        }
        None => format!("struct {name}"),
    }
}

fn claims_about(layout: &Layout) -> Vec<String> {
    let (c_type, size) = (c_type(layout.name), layout.size);
    let relation = if GROWING.contains(&layout.name) { ">=" } else { "==" };
    let mut claims = vec![format!("sizeof({c_type}) {relation} {size}")];
    for &(field, offset, field_size) in layout.fields {
        let field = field.trim_start_matches("r#");
        claims.push(format!("sizeof((({c_type} *)0)->{field}) == {field_size}"));
        claims.push(if layout.name == "verbs_context" {
            format!("sizeof({c_type}) - offsetof({c_type}, {field}) == {}", size - offset)
        } else {
            format!("offsetof({c_type}, {field}) == {offset}")
        });
    }
    claims
}

#[test]
fn layouts_and_constants_match_the_system_header() {
    let layouts =
        [completion::LAYOUTS, device::LAYOUTS, memory::LAYOUTS, queue::LAYOUTS, unions::LAYOUTS];
    check(&["infiniband/verbs.h"], layouts.into_iter().flatten(), constants::CONSTANTS);
}

pub(crate) fn check<'a>(
    headers: &[&str],
    layouts: impl IntoIterator<Item = &'a Layout>,
    constants: &[(&str, i64)],
) {
    let values = constants.iter().map(|(name, value)| format!("{name} == {value}"));
    let mut source: String = headers.iter().map(|name| format!("#include <{name}>\n")).collect();
    for claim in layouts.into_iter().flat_map(claims_about).chain(values) {
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }

    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("claims.c");
    std::fs::write(&file, source).unwrap();
    let output = Command::new("cc").arg("-fsyntax-only").arg(file).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

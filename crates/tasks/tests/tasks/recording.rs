//! Traces and graphs.

use cordage_tasks::Recording;
use cordage_testkit::{Command, have_program, require};
use serde_json::Value;

use crate::with_workers;

const ODD_NAME: &str = "a \"b\" \\N <&amp;>";

fn record(limit: usize) -> Recording {
    let (runtime, mut cell) = (with_workers(1).record(limit).build().unwrap(), [0]);
    let ran = runtime.run(|system| {
        let cell = system.buffer(&mut cell);
        system.task(cell.write(), |_| ()).name(ODD_NAME).push()?;
        system.wait()?;
        let outer = system.system(cell.update(), |system, _| {
            system.task((), |()| Err("no")).name("inner").push().map(drop)
        });
        outer.name("outer").push()?;
        system.task(cell.read(), |_| ()).name("never").push().map(drop)
    });
    assert!(ran.is_err());
    runtime.take_recording()
}

#[test]
fn a_trace_has_a_slice_for_each_task_that_ran_and_an_arrow_for_each_result() {
    let mut text = Vec::new();
    record(100).write_trace(&mut text).unwrap();
    let trace: Value = serde_json::from_slice(&text).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let of = |phase: &str| Vec::from_iter(events.iter().filter(|event| event["ph"] == phase));
    let mut slices = of("X");
    slices.sort_by(|a, b| a["ts"].as_f64().unwrap().total_cmp(&b["ts"].as_f64().unwrap()));
    assert_eq!(Vec::from_iter(slices.iter().map(|it| &it["name"])), [ODD_NAME, "outer", "inner"]);
    assert_eq!(slices[2]["args"]["system"], slices[1]["args"]["task"]);
    assert_eq!(slices[2]["args"]["failed"], true);
    assert!(slices.iter().all(|slice| of("M").iter().any(|name| name["tid"] == slice["tid"])));
    let ([start], [end]) = (&of("s")[..], &of("f")[..]) else { panic!("{trace:#}") };
    assert_eq!(
        (&start["id"], &start["ts"], &end["ts"]),
        (&end["id"], &slices[0]["ts"], &slices[1]["ts"])
    );
    assert_eq!(record(1).left_out(), 3);
}

#[test]
fn graphviz_draws_the_graph() {
    require!(have_program("dot"), "Graphviz is not installed");
    let mut text = Vec::new();
    record(100).write_dot(&mut text).unwrap();
    let drawn = Command::host("dot").arg("-Tjson").input(text).succeed();
    assert_eq!(drawn.stderr, "");
    let graph: Value = serde_json::from_str(&drawn.stdout).unwrap();
    let shown = |id: &Value| {
        let drawing = graph["objects"][id.as_u64().unwrap() as usize]["_ldraw_"].as_array();
        drawing.into_iter().flatten().find_map(|step| step["text"].as_str()).unwrap_or("barrier")
    };
    let edges = graph["edges"].as_array().unwrap().iter();
    let mut edges = Vec::from_iter(edges.map(|edge| (shown(&edge["tail"]), shown(&edge["head"]))));
    edges.sort_unstable();
    let expected = [
        (ODD_NAME, "barrier"),
        (ODD_NAME, "outer"),
        ("barrier", "never"),
        ("barrier", "outer"),
        ("outer", "never"),
    ];
    assert_eq!(edges, expected);
    let mut framed =
        Vec::from_iter(graph["objects"][0]["nodes"].as_array().unwrap().iter().map(shown));
    framed.sort_unstable();
    assert_eq!(framed, ["inner", "outer"]);
}

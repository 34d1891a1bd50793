//! The files of the HPC Challenge, which it keeps in its working directory.

use crate::Fabric;

/// Writes the input for a matrix of this order, on a grid of so many rows and columns of ranks.
pub fn prepare(fabric: &Fabric, order: u32, grid: [u32; 2]) {
    let file = fabric.scratch().join("hpccinf.txt");
    std::fs::write(file, input(order, grid)).expect("write hpcc's input");
}

/// Panics unless a job passed its own checks, which its exit status does not tell. Returns its report.
#[track_caller]
pub fn assert_passed(fabric: &Fabric) -> String {
    let report = std::fs::read_to_string(fabric.scratch().join("hpccoutf.txt"));
    let report = report.expect("read hpcc's report");
    assert!(report.contains("\nSuccess=1\n"), "hpcc failed its own checks:\n{report}");
    report
}

/// hpcc reads one setting from the start of each line, in a fixed order, and skips the rest.
fn input(order: u32, [rows, columns]: [u32; 2]) -> String {
    let settings = [
        "HPC Challenge",
        "",
        "HPL.out",
        "8 output to a file",
        "1 matrix",
        &format!("{order} rows"),
        "1 block size",
        "80",
        "0 row-major ranks",
        "1 grid",
        &format!("{rows} rows of ranks"),
        &format!("{columns} columns of ranks"),
        "16.0 residual threshold",
        "1 panel factorisation",
        "2 right-looking",
        "1 recursion limit",
        "4",
        "1 panel count",
        "2",
        "1 recursive factorisation",
        "1 Crout",
        "1 broadcast",
        "1 modified ring",
        "1 look-ahead depth",
        "1",
        "2 mixed swapping",
        "64 swap threshold",
        "0 transposed L1",
        "0 transposed U",
        "1 equilibrate",
        "8 doubles of alignment",
        "",
        "0 further PTRANS sizes",
        "0",
        "0 further PTRANS block sizes",
        "0",
    ];
    settings.join("\n") + "\n"
}

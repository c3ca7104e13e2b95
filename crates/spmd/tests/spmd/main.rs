mod cases;
mod check;
#[path = "../../../kernels/tests/kernels/example.rs"]
#[expect(dead_code, reason = "the kernels' own tests use the rest")]
mod example;
mod families;
mod harness;
mod interpret;
mod lengths;
mod models;
mod staging;
#[path = "../../../kernels/tests/kernels/table.rs"]
mod table;
mod tables;

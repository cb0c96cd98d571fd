//! Turns on `cfg(loom)` for this package alone.

fn main() {
    println!("cargo::rustc-cfg=loom");
    println!("cargo::rustc-check-cfg=cfg(loom)");
    println!(r#"cargo::rustc-check-cfg=cfg(feature, values(any()))"#);
}

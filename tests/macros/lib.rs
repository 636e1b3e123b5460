//! The attribute by which a scenario states its modes.

use proc_macro::TokenStream;

/// Makes two tests of a function that takes an `Attach`: `NAME::native` and `NAME::tc`.
///
/// The argument says which of them `cargo xtask test` runs: `native`, `tc`, `both`, or `full` for
/// neither. The rest are marked `#[ignore]`, and `cargo xtask test --full` runs them too.
#[proc_macro_attribute]
pub fn scenario(argument: TokenStream, mut function: TokenStream) -> TokenStream {
    let modes = argument.to_string();
    assert!(["native", "tc", "both", "full"].contains(&&*modes), "write native, tc, both or full");
    let mut words = function.clone().into_iter().map(|token| token.to_string());
    let name = words.find(|word| word == "fn").and(words.next()).expect("this is for a function");
    let test = |mode: &str, attach: &str| {
        let ignore = if modes == mode || modes == "both" { "" } else { "#[ignore = \"--full\"]" };
        format!("#[test] {ignore} fn {mode}() {{ super::{name}(lab::Attach::{attach}); }}")
    };
    let module = format!("mod {name} {{ {} {} }}", test("native", "Native"), test("tc", "Tc"));
    function.extend(module.parse::<TokenStream>().expect("the module is valid"));
    function
}

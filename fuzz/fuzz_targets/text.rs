#![no_main]

use authkey_fuzz_parsers::text::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.sow(), |input: &[u8]| TARGET.run(input));

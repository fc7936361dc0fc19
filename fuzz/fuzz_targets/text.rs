#![no_main]

use authkey_fuzz_parsers::text::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.write_seeds(), |input: &[u8]| TARGET.run(input));

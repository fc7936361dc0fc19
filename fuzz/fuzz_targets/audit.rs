#![no_main]

use authkey_fuzz_parsers::audit::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.sow(), |input: &[u8]| TARGET.run(input));

use proptest::prelude::*;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{from_slice, to_vec};

use super::{RequestFrame, ResponseFrame};
use crate::fuzz::{damaged, quick};

const REQUEST: &[u8] = br#"{"challenge":18446744073709551615,"applicants":[{"service":{"namespace":"a","name":"b"},"addresses":["10.0.0.2","::2"]}],"errand":{"knock":[{"frontend":{"address":"::1","port":80,"protocol":"UDP"},"via":"router","homes":["n"]}]}}"#;
const RESPONSE: &[u8] = br#"{"challenge":7,"verdicts":[{"Ok":null},{"Err":"no"}]}"#;

/// What a message is when it has been read and written, if it can be read.
fn reencoded<T: Serialize + DeserializeOwned>(message: &[u8]) -> Option<Vec<u8>> {
    to_vec(&from_slice::<T>(message).ok()?).ok()
}

proptest! {
    #![proptest_config(quick(500))]

    #[test]
    fn what_is_read_of_a_damaged_message_can_be_written(
        request in damaged(Just(REQUEST.to_vec())),
        response in damaged(Just(RESPONSE.to_vec())),
    ) {
        for (reencode, valid, message) in [
            (reencoded::<RequestFrame> as fn(&[u8]) -> _, REQUEST, request),
            (reencoded::<ResponseFrame>, RESPONSE, response),
        ] {
            prop_assert_eq!(reencode(valid), Some(valid.to_vec()));
            let once = reencode(&message);
            prop_assert_eq!(once.as_deref().and_then(reencode), once);
        }
    }
}

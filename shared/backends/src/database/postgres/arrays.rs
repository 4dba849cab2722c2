//! PostgreSQL's text for an array, as JSON. A query has the server convert it, but the log does not.

/// What an array's type says of its elements.
#[derive(Clone, Copy)]
pub(super) struct Elements {
    /// `pg_type.typcategory`: `N` for numbers, `B` for booleans.
    pub(super) category: u8,
    pub(super) delimiter: u8,
}

impl Elements {
    pub(super) fn to_json(self, array: &[u8]) -> Vec<u8> {
        let mut json = Vec::with_capacity(array.len() + 2);
        // Bounds may come first, as in `[0:1]={7,8}`. The catalog's vectors are only `7 8`.
        let Some(start) = array.iter().position(|&byte| byte == b'{') else {
            let numbers = array.iter().map(|&byte| if byte == b' ' { b',' } else { byte });
            return [b'['].into_iter().chain(numbers).chain([b']']).collect();
        };

        let mut bytes = array[start..].iter().copied().peekable();
        while let Some(byte) = bytes.next() {
            match byte {
                b'{' => json.push(b'['),
                b'}' => json.push(b']'),
                _ if byte == self.delimiter => json.push(b','),
                b'"' => {
                    let mut text = Vec::new();
                    while let Some(byte) = bytes.next().filter(|&byte| byte != b'"') {
                        text.extend(if byte == b'\\' { bytes.next() } else { Some(byte) });
                    }
                    push_string(&text, &mut json);
                }
                first => {
                    let mut word = vec![first];
                    let is_within = |byte: &u8| *byte != b'}' && *byte != self.delimiter;
                    word.extend(std::iter::from_fn(|| bytes.next_if(is_within)));
                    self.push_word(&word, &mut json);
                }
            }
        }
        json
    }

    fn push_word(self, word: &[u8], json: &mut Vec<u8>) {
        let is_number = || word.iter().all(|byte| b"0123456789+-.e".contains(byte));
        match (self.category, word) {
            (_, b"NULL") => json.extend(b"null"),
            (b'B', b"t") => json.extend(b"true"),
            (b'B', b"f") => json.extend(b"false"),
            (b'N', _) if is_number() => json.extend(word),
            _ => push_string(word, json),
        }
    }
}

fn push_string(text: &[u8], json: &mut Vec<u8>) {
    json.extend(serde_json::Value::from(String::from_utf8_lossy(text)).to_string().into_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_becomes_the_json_that_the_server_would_give() {
        for (category, delimiter, array, json) in [
            (b'N', b',', "[0:1]={{1,NULL},{-2.5e-07,NaN}}", r#"[[1,null],[-2.5e-07,"NaN"]]"#),
            (b'S', b',', r#"{"NULL","a,\"b}\\",7,""}"#, r#"["NULL","a,\"b}\\","7",""]"#),
            (b'B', b',', "{t,f}", "[true,false]"),
            (b'G', b';', "{(1,1),(0,0);(2,2),(1,1)}", r#"["(1,1),(0,0)","(2,2),(1,1)"]"#),
            (b'N', b',', "1 2", "[1,2]"),
            (b'N', b',', "{}", "[]"),
        ] {
            assert_eq!(Elements { category, delimiter }.to_json(array.as_bytes()), json.as_bytes());
        }
    }
}

//! Estimates the tokens of a request's input, and tells whether its body has all of it.

use super::report::BYTES_PER_TOKEN;
use crate::body::unescaped_length;

/// For an image, a recording or a file. Its size in base64 says little about its tokens.
const TOKENS_PER_ATTACHMENT: u64 = 1000;

#[derive(Default)]
pub(super) struct InputSize {
    attachments: u64,
    /// The bytes of the body that stand for no text.
    other_bytes: usize,
    /// The parts that say they are images, and those of them whose bytes are in the body.
    images: u64,
    inline_images: u64,
    /// It names a file or an item that the provider has.
    pub names_stored: bool,
    names_url: bool,
}

impl InputSize {
    /// Takes each string of the body, undecoded. It knows every provider's forms, since servers that copy one API take
    /// those of others too.
    pub fn note(&mut self, name: &[u8], text: &[u8]) {
        let is_attachment = match name {
            b"url" | b"image_url" | b"file_data" if text.starts_with(b"data:") => true,
            b"data" | b"file_data" | b"result" => is_base64(text),
            _ => false,
        };
        let is_sealed = matches!(
            name,
            b"signature" | b"thoughtSignature" | b"thought_signature" | b"encrypted_content" | b"encrypted_index"
        );
        self.attachments += u64::from(is_attachment);
        self.other_bytes +=
            text.len() - if is_attachment || (is_sealed && is_base64(text)) { 0 } else { unescaped_length(text) };
        self.images += u64::from(name == b"type" && matches!(text, b"image" | b"image_url" | b"input_image"));
        self.inline_images += u64::from(match name {
            b"url" | b"image_url" => is_attachment,
            _ => name == b"media_type" && text.starts_with(b"image"),
        });
        self.names_url |= matches!((name, text), (b"file_url" | b"document_url", _) | (b"type", b"url"));
        self.names_stored |= match name {
            b"file_id" | b"fileUri" | b"file_uri" => true,
            b"type" => text == b"item_reference",
            // No client has a reason to escape a letter of ASCII, but to hide one of these names.
            _ => name.contains(&b'\\') && name.windows(5).any(|part| matches!(part, br"\u005" | br"\u006" | br"\u007")),
        };
    }

    /// Whether the provider has to fetch a part of it, which any server can do.
    pub fn is_partly_fetched(&self) -> bool {
        self.names_url || self.images > self.inline_images
    }

    pub fn tokens(&self, body_length: usize) -> u64 {
        let text = body_length.saturating_sub(self.other_bytes) as u64;
        text.div_ceil(BYTES_PER_TOKEN)
            + (self.attachments + self.images.saturating_sub(self.inline_images)) * TOKENS_PER_ATTACHMENT
    }
}

/// Judged by its start, which no prose would get through.
fn is_base64(text: &[u8]) -> bool {
    text.get(..256).is_some_and(|start| start.iter().all(|it| it.is_ascii_alphanumeric() || b"+/-_\\".contains(it)))
}

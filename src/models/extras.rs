//! Finds what a request brings in beside its own model: other models, tiers, and the provider's own tools.

use crate::body::{BodyError, JsonKind, JsonReader};
use crate::policy::pricing::{
    IMAGE_GENERATION, Order, STANDARD_TIER, WEB_SEARCH, is_paid_tool, snake_case, tier_name, tool_name,
};

const LONGEST_NAME: usize = 256;
/// Of each: further models, tiers and paid tools.
const MOST_NAMES: usize = 32;

/// The caller runs these, so they cost only their tokens, and a call ends when it needs one.
const CALLERS_TOOLS: [&str; 12] = [
    "function",
    "custom",
    "namespace",
    "bash",
    "text_editor",
    "computer",
    "computer_use",
    "computer_use_preview",
    "memory",
    "shell",
    "local_shell",
    "apply_patch",
];

/// Reads parts of a request into its order.
pub(super) struct Extras<'o> {
    pub order: &'o mut Order,
    /// The provider runs a tool, and so adds to the input.
    pub runs_tools: &'o mut bool,
}

/// What one object in a list of tools, plugins or fallbacks says.
#[derive(Default)]
struct Item {
    /// Servers differ on which of two counts.
    kinds: Vec<Box<str>>,
    models: Vec<Box<str>>,
}

impl Extras<'_> {
    pub fn add_tier(&mut self, name: &str) -> Result<(), BodyError> {
        add_tier(&mut self.order.tiers, name)
    }

    /// Most providers ignore the header, so it earns no discount unless the answer names its tier.
    pub fn add_tier_of_header(&mut self, name: &str) -> Result<(), BodyError> {
        if self.order.tiers.is_empty() && tier_name(name).as_deref() != Some("priority") {
            self.order.tiers.push(STANDARD_TIER.into());
        }
        self.add_tier(name)
    }

    pub fn add_paid_tool(&mut self, name: &str) -> Result<(), BodyError> {
        *self.runs_tools = true;
        add(&mut self.order.paid_tools, name.into())
    }

    /// Takes names, objects, and lists of them.
    pub fn read(&mut self, reader: &mut JsonReader) -> Result<(), BodyError> {
        let mut item = Item::default();
        match reader.kind() {
            JsonKind::Array => return reader.array(|reader| self.read(reader)),
            JsonKind::Object => reader.object(|reader, member| self.read_member(reader, member, &mut item))?,
            JsonKind::String | JsonKind::Word => read_names(reader, &mut item.models)?,
        }
        // A function's schema may have anything under any name.
        if !item.kinds.is_empty()
            && item.kinds.iter().all(|kind| CALLERS_TOOLS.contains(&&*tool_name(kind)) && !kind.contains(':'))
        {
            return Ok(());
        }
        for tool in item.kinds.iter().map(|kind| tool_name(kind)) {
            *self.runs_tools = true;
            match (&*tool, item.models.first()) {
                (IMAGE_GENERATION, Some(model)) => self.order.image_model = Some(model.clone()),
                (tool, _) if is_paid_tool(tool) => self.add_paid_tool(tool)?,
                _ => {}
            }
        }
        item.models.into_iter().try_for_each(|model| add(&mut self.order.further_models, model))
    }

    fn read_member(&mut self, reader: &mut JsonReader, member: &[u8], item: &mut Item) -> Result<(), BodyError> {
        let member = snake_case(str::from_utf8(member).ok().filter(|it| it.len() <= LONGEST_NAME).unwrap_or_default());
        let mut names = Vec::new();
        match (member.as_str(), reader.kind()) {
            ("type", _) => read_names(reader, &mut item.kinds),
            ("model" | "models" | "analysis_models" | "answering_model" | "reasoning_model" | "model_name", kind)
                if kind != JsonKind::Object =>
            {
                read_names(reader, &mut item.models)
            }
            // Where a tool, or a way of routing, keeps its settings.
            ("parameters" | "svg" | "models" | "manual_mode", JsonKind::Object) => {
                let mut inner = Item::default();
                reader.object(|reader, member| self.read_member(reader, member, &mut inner))?;
                inner.models.into_iter().try_for_each(|model| add(&mut item.models, model))
            }
            ("speed", _) => {
                read_names(reader, &mut names)?;
                names.iter().try_for_each(|name| add_tier(&mut self.order.further_tiers, name))
            }
            // OpenRouter's plugin.
            ("id", _) => {
                read_names(reader, &mut names)?;
                if names.iter().any(|id| **id == *"web") { self.add_paid_tool(WEB_SEARCH) } else { Ok(()) }
            }
            // A shell that is not the caller's runs in one of the provider's containers.
            ("environment", JsonKind::Object) => {
                let mut is_hosted = false;
                reader.strings(b"", &mut |name, text| is_hosted |= name == b"type" && text != b"local")?;
                if is_hosted { self.add_paid_tool("code_interpreter") } else { Ok(()) }
            }
            // Gemini names a tool by a member. These cost only tokens there.
            ("code_execution" | "url_context" | "file_search" | "mcp_servers", JsonKind::Object | JsonKind::Array) => {
                *self.runs_tools = true;
                reader.skip()
            }
            (member, JsonKind::Object) if is_paid_tool(&tool_name(member)) => {
                self.add_paid_tool(&tool_name(member))?;
                reader.skip()
            }
            _ => reader.skip(),
        }
    }
}

/// Takes a string, or a list of them, and passes over anything else.
fn read_names(reader: &mut JsonReader, names: &mut Vec<Box<str>>) -> Result<(), BodyError> {
    match reader.kind() {
        JsonKind::Array => reader.array(|reader| read_names(reader, names)),
        JsonKind::String => add(names, String::from_utf8_lossy(&reader.string()?).into()),
        JsonKind::Object | JsonKind::Word => reader.skip(),
    }
}

fn add_tier(tiers: &mut Vec<Box<str>>, name: &str) -> Result<(), BodyError> {
    tier_name(name).filter(|tier| **tier != *STANDARD_TIER).map_or(Ok(()), |tier| add(tiers, tier))
}

fn add(names: &mut Vec<Box<str>>, name: Box<str>) -> Result<(), BodyError> {
    if names.contains(&name) {
        return Ok(());
    }
    if names.len() == MOST_NAMES || name.len() > LONGEST_NAME {
        return Err(BodyError::BadValue {
            name: "the names of models, tiers and tools",
            expected: "at most 32, of 256 bytes each",
        });
    }
    names.push(name);
    Ok(())
}

"""All that a profile can say about a program."""

import attrs

from mam_fsm.agents import profile_checks as checks
from mam_fsm.agents.headless_profile import HeadlessProfile, as_headless


@attrs.frozen(kw_only=True)
class ProfileFields:
    """How to read one program's screen, and which keys it takes. See docs/profiles.md."""

    #: The mark that starts the input box. What follows it is the draft.
    prompt: str = attrs.field(kw_only=False, converter=checks.as_regex, validator=checks.regex)
    #: The start of the hint that an empty box shows.
    placeholder: str | None = checks.optional_regex()
    #: A row that borders the box.
    rule: str | None = checks.optional_regex()
    #: Shown next to the box during work.
    busy: str | None = checks.optional_regex()
    #: Shown while a question waits for a key.
    dialog: str | None = checks.optional_regex()
    #: Whether the program takes a bracketed paste, and so a prompt of several lines.
    paste: bool = attrs.field(default=False, validator=checks.flag)
    name: str = attrs.field(default="custom", validator=checks.text)

    #: Searched for in all the text above the box, and matched from the first row below it. With
    #: `below`, the box is known exactly, and `busy` and `dialog` are never looked for above it.
    above: str | None = checks.optional_regex()
    below: str | None = checks.optional_regex()
    #: The row above a box whose first row, with the prompt, has scrolled out of sight.
    scrolled: str | None = checks.optional_regex()
    #: What is not text in the rows of the box, such as its borders.
    margin: str | None = checks.optional_regex()
    #: Searched for in all the text above the box, where it shows work.
    spinner: str | None = checks.optional_regex()
    #: Searched for in the whole screen, where nothing near the box shows the work.
    streaming: str | None = checks.optional_regex()
    #: A screen on which only the title can tell whether work goes on.
    unfinished: str | None = checks.optional_regex()
    #: A screen on which work may go on with no sign but new text.
    silent: str | None = checks.optional_regex()
    #: A menu that is drawn over the transcript and leaves the box showing.
    overlay: str | None = checks.optional_regex()
    busy_title: str | None = checks.optional_regex()
    dialog_title: str | None = checks.optional_regex()
    #: Whether the terminal's cursor is in the box whenever the box takes keys.
    cursor_in_box: bool = attrs.field(default=False, validator=checks.flag)
    #: Whether dim text in the box is always a hint.
    dim_placeholder: bool = attrs.field(default=False, validator=checks.flag)

    #: What the box shows in place of a long paste.
    chip: str | None = checks.optional_regex()
    #: The largest paste that reaches the model as the user's own words, not as a quotation.
    inline_chars: int | None = attrs.field(default=None, validator=checks.count)
    inline_lines: int | None = attrs.field(default=None, validator=checks.count)
    #: Seconds from the echo to Enter. Some programs take a quicker Enter as part of the paste.
    enter_gap: float = attrs.field(default=0.15, validator=checks.seconds)
    #: The tmux keys that stop work, and those that empty a box that holds a draft.
    interrupt: tuple[str, ...] = attrs.field(
        default=(), converter=checks.as_keys, validator=checks.keys
    )
    clear: tuple[str, ...] = attrs.field(
        default=(), converter=checks.as_keys, validator=checks.keys
    )

    #: Searched for in the whole screen. It matches while a usage limit is the last thing to have
    #: happened, and from the match onwards the screen may tell when that ends.
    limit: str | None = checks.optional_regex()
    #: Shown while the program waits for the reset, to go on by itself.
    limit_waiting: str | None = checks.optional_regex()
    #: A menu that a limit opens, and the keys that leave it with no change of model or plan.
    limit_menu: str | None = checks.optional_regex()
    limit_keys: tuple[str, ...] = attrs.field(
        default=(), converter=checks.as_keys, validator=checks.keys
    )

    #: How to run the program with no terminal, if it can be.
    headless: HeadlessProfile | None = attrs.field(default=None, converter=as_headless, hash=False)

    @property
    def shows_busy(self) -> bool:
        """Whether there is any sign of work. Without one, only a still screen can be ready."""
        return bool(self.busy or self.spinner or self.busy_title)

"""The verdict's prompts and words, on made-up captions and figures."""

from mm.evaluation.verdict.prompts import in_new_scenes


def test_without_a_trigger_new_prompts_still_name_the_subject():
    captions = ["Anna sits on a bench.", "A photo of Anna", "The video shows Anna"]
    prompts = in_new_scenes(captions, None)
    assert all("Anna" in prompt and prompt not in captions for prompt in prompts)
    assert len(set(prompts)) == 12

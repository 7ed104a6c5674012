"""Every autoencoder of diffusers is accounted for, and those without fused coders are served too."""

import inspect
import sys
import types

import convstep
import diffusers
import pytest
import torch
from convstep._patch import trial
from diffusers.models import autoencoders
from oracles import error
from vaes import MODELS, TOLERANCE, convs, counting, latents

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("error:convstep")]

H3 = {
    "latent_channels": 4,
    "block_out_channels": (8, 16),
    "layers_per_block": 1,
    "spatial_downsample_factors": (2, 1),
    "temporal_downsample_factors": (2, 1),
    "norm_num_groups": 2,
    "decoder_num_layers": 1,
    "decoder_num_attention_heads": 1,
}
UNET = {"block_out_channels": [8] * 4, "layers_per_block": 1, "norm_num_groups": 2, "latent_channels": 4}
# A tiny configuration and a clip's shape, for each class that has a layer's adapter or the plain tier.
OTHERS = {
    "AutoencoderKLMiniMaxH3": (H3 | {"clip_length": 5, "token_drop": 1}, (1, 3, 5, 8, 8)),
    "AutoencoderKLMiniMaxH3Image": (H3, (1, 3, 8, 8)),
    "AutoencoderKLPImageOSS": (H3, (1, 3, 1, 8, 8)),
    "AutoencoderKLAllegro": (UNET, (1, 3, 4, 16, 16)),
    "AutoencoderKLMagvit": (UNET, (1, 3, 5, 16, 16)),
    "AutoencoderKLKVAEVideo": (
        {"ch": 32, "ch_mult": (1, 1, 1), "num_res_blocks": 1, "z_channels": 4},
        (1, 3, 5, 8, 8),
    ),
    "AutoencoderVidTok": ({"ch": 8, "ch_mult": [1, 1, 2, 2], "num_res_blocks": 1}, (1, 3, 5, 16, 16)),
    "Kandinsky6SRVAE": (
        {
            "latent_channels": 4,
            "encoder_block_out_channels": (8, 8, 16, 16),
            "decoder_block_out_channels": (8, 8, 16, 16),
            "layers_per_block": 1,
        },
        (1, 3, 5, 16, 16),
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_class_with_a_3x3x3_convolution_is_known_and_served():
    found = set()
    for name, kind in inspect.getmembers(autoencoders, inspect.isclass):
        options = list(inspect.signature(kind.__init__).parameters.values())[1:]
        if any(each.default is each.empty for each in options):  # it cannot be built without a checkpoint
            assert "Conv3d" not in inspect.getsource(inspect.getmodule(kind)), name
            continue
        with torch.device("meta"):
            vae = kind()
        if convs(vae):
            original = kind.__init__.__qualname__.partition(".")[0]  # a former name is a subclass of it
            found.add(original)
            served = convstep.patch(vae).served
            assert convs(vae).keys() <= served.keys(), name
            assert ({"encoder", "decoder"} <= served.keys()) == (original not in OTHERS), name
    assert found == {name for name, _ in MODELS.values()} | OTHERS.keys()


@pytest.mark.parametrize("name", OTHERS)
def test_every_convolution_of_the_others_runs_in_convstep(device, name):
    config, shape = OTHERS[name]
    autocasts = name == "AutoencoderVidTok"  # the CPU has no 16-bit avg_pool3d
    vae = getattr(diffusers, name)(**config).eval()
    torch.nn.Module.to(vae, device, torch.float32 if autocasts else torch.float16)
    x, layers = latents(device, shape=shape), []

    @torch.autocast(device, torch.float16, enabled=autocasts)
    def run():
        if name == "AutoencoderKLAllegro":  # it encodes and decodes only in tiles of 24 frames
            return vae.encoder(x), vae.decoder(latents(device, shape=(1, 4, 2, 2, 2)))
        encoded = vae.encode(x).latent_dist.mean
        if not convs(vae.decoder):
            return (encoded,)
        decoded = vae.decode(latents(device, shape=encoded.shape))
        return encoded, getattr(decoded, "sample", decoded)

    hooks = [each.register_forward_hook(lambda *_: layers.append(1)) for each in convs(vae).values()]
    wanted = run()
    for hook in hooks:
        hook.remove()
    convstep.patch(vae)
    with counting() as calls:
        results = run()
    assert calls["3x3x3"] >= len(layers) >= len(convs(vae))
    for got, want in zip(results, wanted, strict=True):
        assert error(got, want) < TOLERANCE
        assert got.is_contiguous() or not want.is_contiguous()


@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("mode", ["constant", "replicate", "reflect"])
@pytest.mark.parametrize(
    "edit",
    [
        None,
        ("self.temporal_padding, 0)", "0, self.temporal_padding)"),
        ('mode="constant"', 'mode="replicate"'),
        ('mode="constant"', 'mode="replicate" if hidden_states.shape[2] == 1 else "constant"'),
        ("mode=self.spatial_padding_mode", "mode=self.padding_mode.replace('zeros', 'reflect')"),
    ],
    ids=["exact", "other end", "other history", "images differ", "other setting"],
)
def test_only_an_exact_copy_of_minimax_h3s_convolution_is_served(monkeypatch, edit, mode, frames):
    """In a file that a later diffusers might have: MiniMax H3's, under other names."""
    text = inspect.getsource(autoencoders.autoencoder_kl_minimax_h3).replace("MiniMaxH3", "Later")
    later = types.ModuleType(f"{autoencoders.__name__}.later")
    monkeypatch.setitem(sys.modules, later.__name__, later)
    exec(text.replace(*edit) if edit else text, vars(later))
    conv = later.LaterVideoCausalConv3d(4, 8, 3, 1, 1, 2, spatial_padding_mode=mode).half()
    x = latents(shape=(1, 4, frames, 2, 3))
    want = conv(x)
    report = convstep.patch(conv)
    with counting() as calls:
        assert error(conv(x), want) < TOLERANCE
    assert (calls["3x3x3"], len(report.left)) == ((0, 1) if edit else (1, 0))


def test_a_monkeypatched_layer_warns_once_and_its_trials_add_nothing(monkeypatch):
    kind = autoencoders.autoencoder_kl_minimax_h3.MiniMaxH3VideoCausalConv3d
    conv, stock = kind(4, 8, 3, 1, 1, 2).half(), kind.forward
    monkeypatch.setattr(trial, "_passed", set())
    monkeypatch.setattr(kind, "forward", lambda self, x: -stock(self, x))
    convstep.patch(conv)  # a warning is an error here
    with pytest.warns(UserWarning, match="has been changed") as caught:
        results = [conv(latents()) for _ in range(2)]
    assert len(caught) == 1
    assert torch.equal(results[1], -stock(conv, latents()))
